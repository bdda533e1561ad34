"""Opens a file of molecules with the reader for its format."""

import argparse
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ..chem import rdkit_chem
from .header import DELIMITERS, SEARCHED_LINES, find_header, number_columns
from .row import Row
from .sdf import SdfReader
from .smi import SmiReader
from .table import TableReader
from .text import Lines, format_suffix

SDF_SUFFIXES = (".sdf", ".sd", ".mol")
SMI_SUFFIXES = (".smi", ".smiles", ".cxsmi", ".cxsmiles", ".ism", ".can")


def add_reader_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the file (detected when left out)")
    group.add_argument(
        "--smiles-column", metavar="NAME", help="its name, or its number if there is no header"
    )
    group.add_argument("--delimiter", help="one character, or 'tab'")
    group.add_argument("--encoding", help="for instance cp1252")


def _choose_reader(
    source: Lines, column: str | None, delimiter: str | None
) -> SdfReader | SmiReader | TableReader:
    suffix = format_suffix(source.path)
    if suffix in SDF_SUFFIXES:
        return SdfReader(source)
    is_smi = suffix in SMI_SUFFIXES
    head = list(itertools.islice(source, SEARCHED_LINES))
    delimiters = delimiter or DELIMITERS + " " * is_smi
    header = find_header(source, head, column, delimiters, is_smi)
    if header is None and is_smi and not column:
        return SmiReader(source)
    header = header or number_columns(source, head, column, delimiters)
    if header.delimiter == " ":
        unnamed = ["name"] if len(header.columns) == 1 and header.lines else []
        return SmiReader(source, header.columns + unnamed, header.smiles, header.lines)
    return TableReader(source, header)


class MoleculeFile:
    """A file's rows, to iterate as often as needed. Blank rows are skipped, cells stripped."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        smiles_column: str | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
    ) -> None:
        self.path = Path(path)
        self._source = Lines(self.path, encoding)
        delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
        if delimiter is not None and len(delimiter) != 1:
            raise ValueError(f"--delimiter must be one character or 'tab', not {delimiter!r}")
        if not any(line.strip() for line in self._source):
            raise ValueError(f"{path} is empty")
        self._reader = _choose_reader(self._source, smiles_column, delimiter)
        self.columns = self._reader.columns

    @property
    def fraction_read(self) -> float:
        return self._source.fraction_read

    @classmethod
    def from_flags(cls, path: str | os.PathLike[str], flags: argparse.Namespace) -> "MoleculeFile":
        return cls(path, flags.smiles_column, flags.delimiter, flags.encoding)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._reader)

    def column(self, name: str) -> int:
        """The position of the column with this name, in any letter case."""
        wanted = name.strip()
        found = [i for i, column in enumerate(self.columns) if column == wanted] or [
            i for i, column in enumerate(self.columns) if column.casefold() == wanted.casefold()
        ]
        if len(found) != 1:
            raise ValueError(f"{self.path} has {len(found)} columns {name!r} among {self.columns}")
        return found[0]


def example_molecules() -> MoleculeFile:
    """The 4,999 NCI molecules that ship with RDKit."""
    rdkit_chem()
    from rdkit import RDConfig

    return MoleculeFile(Path(RDConfig.RDDataDir) / "NCI" / "first_5K.smi")
