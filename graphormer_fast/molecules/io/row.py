"""What a reader is, and the rows that it yields."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..chem import Graph, parse_mol_block, parse_smiles, to_graph
from .text import TOO_LONG

# What CXSMILES adds after a SMILES and a space.
EXTENSION = r" \|[^|]*\|"
_WHOLE_SMILES = re.compile(rf"\S+(?: *{EXTENSION})?")


@dataclass
class Row:
    line: int
    """Where the row begins in its file, counting from 1."""
    cells: list[str]
    """One per column of the file."""
    molecule: str
    """A SMILES, or an SDF record's connection table."""
    is_sdf: bool = False
    problem: str = ""
    """Why the row could not be read, if it could not."""

    @classmethod
    def of_table(cls, line: int, cells: list[str], width: int, smiles: int) -> "Row":
        """A row of `width` cells, whose SMILES is the cell at index `smiles`."""
        if cells == [TOO_LONG]:
            return cls(line, [""] * width, "", problem=TOO_LONG)
        extra = cells[width:]
        problem = f"more cells than the header: {extra}" if any(extra) else ""
        cells = cells[:width] + [""] * (width - len(cells))
        return cls(line, cells, cells[smiles].strip(), problem=problem)

    def mol(self) -> Any:
        """The RDKit molecule. Raises ValueError with the reason if there is none."""
        if self.problem:
            raise ValueError(self.problem)
        if self.is_sdf:
            return parse_mol_block(self.molecule)
        if not self.molecule:
            raise ValueError("the SMILES is empty")
        if not _WHOLE_SMILES.fullmatch(self.molecule):
            # RDKit would take the rest for a name, and read half a molecule.
            raise ValueError("invalid SMILES: it contains a space")
        return parse_smiles(self.molecule)

    def graph(self, canonical: bool = False) -> Graph:
        return to_graph(self.mol(), canonical, self.molecule)


class Reader(NamedTuple):
    columns: list[str]
    rows: Callable[[], Iterator[Row]]
    """Reads from the start each time it is called."""
    delimiter: str | None = None
    types: Sequence[Any] = ()
    """For a Parquet file: each column's Arrow type, if Arrow can cast it to text and back."""


def is_molecule(cells: list[str], index: int) -> bool:
    """Whether there is a cell at this index, and it holds a valid SMILES."""
    try:
        return 0 <= index < len(cells) and Row(0, [], cells[index].strip()).mol() is not None
    except ValueError:
        return False
