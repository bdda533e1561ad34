"""Opens a table of molecules with the reader for its format."""

import argparse
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..chem import rdkit_chem
from .header import (
    DELIMITERS,
    SEARCHED_LINES,
    find_header,
    find_molecules,
    molecule_columns,
    split_cells,
)
from .row import Row
from .sdf import SdfReader
from .smi import SmiReader, split_smiles_and_name
from .table import TableReader
from .text import Lines, format_suffix
from .typed import ColumnsReader, ParquetReader, WorkbookReader

SDF_SUFFIXES = (".sdf", ".sd", ".mol")
SMI_SUFFIXES = (".smi", ".smiles", ".cxsmi", ".cxsmiles", ".ism", ".can")
# By a file's first four bytes.
_BINARY_READERS = {b"PAR1": ParquetReader, b"PK\x03\x04": WorkbookReader}
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


def add_reader_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the file (detected when left out)")
    group.add_argument(
        "--smiles-column", metavar="NAME", help="its name, or its number if there is no header"
    )
    group.add_argument("--delimiter", help="one character, or 'tab'")
    group.add_argument("--encoding", help="for instance cp1251 or shift_jis")


def _text_reader(source: Lines, column: str | None, delimiter: str | None) -> Any:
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
            return SmiReader(source)
    header = header or find_molecules(tables, column)
    if header.delimiter == " ":
        unnamed = ["name"] if len(header.columns) == 1 and header.lines else []
        return SmiReader(source, header.columns + unnamed, header.smiles, header.lines)
    return TableReader(source, header)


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
        try:
            self._reader = (
                self._open(smiles_column, delimiter)
                if is_path
                else ColumnsReader(source, smiles_column)
            )
        except ValueError as error:
            raise self._named(error) from None
        self.delimiter = self._reader.header.delimiter if hasattr(self._reader, "header") else None
        self.types: list[Any] = getattr(self._reader, "types", [])
        """The Arrow types of a Parquet file's columns, with None for text."""

    def _open(self, column: str | None, delimiter: str | None) -> Any:
        if self.path.exists() and not self.path.is_file():
            raise ValueError("it is not a regular file")
        with self.path.open("rb") as file:
            start = file.read(4)
        if start == _OLD_EXCEL:
            raise ValueError("it is an .xls or encrypted workbook; save it as .xlsx or CSV")
        if start == b"PAR1" and format_suffix(self.path) in (".csv", ".tsv", *SMI_SUFFIXES):
            start = b""  # a column may be named after that receptor
        if start in _BINARY_READERS:
            return _BINARY_READERS[start](self.path, column)
        return _text_reader(self._lines, column, delimiter)

    def _named(self, error: ValueError) -> ValueError:
        return ValueError(f"{self.path}: {error}")

    @classmethod
    def from_flags(cls, path: str | os.PathLike[str], flags: argparse.Namespace) -> "MoleculeFile":
        return cls(path, flags.smiles_column, flags.delimiter, flags.encoding)

    @property
    def columns(self) -> list[str]:
        """For an SDF this reads the whole file, unless it has been iterated to its end."""
        try:
            return list(self._reader.columns)
        except ValueError as error:
            raise self._named(error) from None

    @property
    def fraction_read(self) -> float:
        return getattr(self._reader, "fraction_read", self._lines.fraction_read)

    def __iter__(self) -> Iterator[Row]:
        try:
            yield from self._reader
        except ValueError as error:
            raise self._named(error) from None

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
