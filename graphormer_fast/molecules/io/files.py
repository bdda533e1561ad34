"""Opens a table of molecules with the reader for its format."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..chem import rdkit_chem
from .header import (
    DELIMITERS,
    SEARCHED_LINES,
    Header,
    find_header,
    find_molecules,
    molecule_columns,
    split_cells,
)
from .row import Reader, Row
from .sdf import SdfReader
from .smi import smi_rows, split_smiles_and_name
from .table import table_rows
from .text import Lines, format_suffix
from .typed import open_columns, open_parquet, open_workbook

SDF_SUFFIXES = (".sdf", ".sd", ".mol")
SMI_SUFFIXES = (".smi", ".smiles", ".cxsmi", ".cxsmiles", ".ism", ".can")
# By a file's first four bytes.
_BINARY_READERS = {b"PAR1": open_parquet, b"PK\x03\x04": open_workbook}
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


def _text_reader(source: Lines, column: str | None, delimiter: str | None) -> Reader | SdfReader:
    head = list(itertools.islice(source, SEARCHED_LINES))
    if not any(line.strip() for line in itertools.chain(head, source)):
        raise ValueError("the file is empty")
    suffix = format_suffix(source.path)
    if suffix in SDF_SUFFIXES:
        return SdfReader(source)
    is_smi = suffix in SMI_SUFFIXES
    tables = {d: [split_cells(line, d) for line in head] for d in delimiter or DELIMITERS + " "}
    header = find_header(tables, column, is_smi)
    if header is None and is_smi and not column:
        starts_with_smiles = 0 in molecule_columns(list(map(split_smiles_and_name, head)))
        if starts_with_smiles or not any(map(molecule_columns, tables.values())):
            header = Header(0, " ", ["smiles", "name"], 0)
    header = header or find_molecules(tables, column)
    if header.delimiter != " ":
        return Reader(header.columns, lambda: table_rows(source, header), header.delimiter)
    columns = header.columns + (["name"] if len(header.columns) == 1 and header.lines else [])
    return Reader(columns, lambda: smi_rows(source, columns, header.smiles, header.lines))


class MoleculeFile:
    """The rows of a file, a DataFrame or a mapping of columns. It can be iterated repeatedly."""

    def __init__(
        self,
        source: Any,
        smiles_column: str | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
    ) -> None:
        delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
        if delimiter is not None and len(delimiter) != 1:
            raise ValueError(f"--delimiter must be one character or 'tab', not {delimiter!r}")
        is_path = isinstance(source, str | os.PathLike)
        if not is_path and not hasattr(source, "items"):
            raise TypeError(f"expected a path, DataFrame or dict, not {type(source).__name__}")
        self.path = Path(source if is_path else "the table")
        self._lines = Lines(self.path, encoding)
        with self._naming_errors():
            self._reader = self._open(source, smiles_column, delimiter)
        self.delimiter, self.types = self._reader.delimiter, self._reader.types

    def _open(self, source: Any, column: str | None, delimiter: str | None) -> Reader | SdfReader:
        if hasattr(source, "items"):
            return open_columns(source, column)
        if self.path.exists() and not self.path.is_file():
            raise ValueError("it is not a regular file")
        with self.path.open("rb") as file:
            start = file.read(4)
        if start == _OLD_EXCEL:
            raise ValueError("it is an .xls or encrypted workbook; save it as .xlsx or CSV")
        if start == b"PAR1" and format_suffix(self.path) in (".csv", ".tsv", *SMI_SUFFIXES):
            start = b""  # a column may be named after that receptor
        if start in _BINARY_READERS:
            return _BINARY_READERS[start](self._lines, column)
        return _text_reader(self._lines, column, delimiter)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None

    @property
    def columns(self) -> list[str]:
        """For an SDF this reads the whole file, unless it has been iterated to its end."""
        with self._naming_errors():
            return list(self._reader.columns)

    @property
    def fraction_read(self) -> float:
        return self._lines.fraction_read

    def __iter__(self) -> Iterator[Row]:
        with self._naming_errors():
            yield from self._reader.rows()

    def column(self, name: str) -> int:
        """The index of the column with this name, in any letter case."""
        wanted, columns = name.strip(), self.columns
        found = [i for i, column in enumerate(columns) if column == wanted] or [
            i for i, column in enumerate(columns) if column.strip().casefold() == wanted.casefold()
        ]
        if len(found) != 1:
            raise ValueError(f"{self.path} has {len(found)} columns {name!r} among {columns}")
        return found[0]


def example_molecules() -> MoleculeFile:
    """The 4,999 NCI molecules that ship with RDKit."""
    rdkit_chem()
    from rdkit import RDConfig

    return MoleculeFile(Path(RDConfig.RDDataDir) / "NCI" / "first_5K.smi")
