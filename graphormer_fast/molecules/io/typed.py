"""Tables whose cells have types: Parquet files, Excel workbooks and columns in memory.

Their cells become text, so that the rest of the package treats all formats alike.
"""

import datetime
import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..chem import rdkit_chem
from .header import SEARCHED_LINES, find_header, find_molecules, find_smiles_column
from .row import Row

_PARQUET_BATCH = 4096


def to_text(value: Any) -> str:
    """A cell as a CSV file would hold it. None and the missing values of pandas become ""."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, rdkit_chem().Mol):
        return str(rdkit_chem().MolToSmiles(value))
    text = str(value)
    if isinstance(value, datetime.datetime):  # Excel stores a date as its midnight
        text = text.removesuffix(" 00:00:00")
    return "" if text in ("None", "nan", "<NA>", "NaT") else text


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        raise ValueError(f"the file is damaged, or is not {kind}: {error}") from None


class ColumnsReader:
    """A pandas DataFrame, or a mapping from names to columns. A row's `line` is its position."""

    def __init__(self, table: Any, smiles_column: str | None) -> None:
        self.columns = [str(name) for name, _ in table.items()]
        self._values = [values for _, values in table.items()]
        if len(lengths := {len(values) for values in self._values}) > 1:
            raise ValueError(f"the columns have different lengths: {sorted(lengths)}")
        head = list(itertools.islice(self._cells(), SEARCHED_LINES))
        self._smiles = find_smiles_column(self.columns, head, smiles_column)

    def _cells(self) -> Iterator[list[str]]:
        return (list(map(to_text, values)) for values in zip(*self._values, strict=True))

    def __iter__(self) -> Iterator[Row]:
        for number, cells in enumerate(self._cells(), 1):
            yield Row.of_table(number, cells, len(cells), self._smiles)


class ParquetReader(ColumnsReader):
    def __init__(self, path: Path, smiles_column: str | None) -> None:
        import pyarrow as pa
        from pyarrow import parquet

        self._path, self.fraction_read = path, 0.0
        with _reading("a Parquet file"):
            schema = parquet.read_schema(path)
        self.columns = schema.names
        kinds = "integer floating boolean decimal date timestamp".split()
        self.types = [
            kind if any(getattr(pa.types, f"is_{name}")(kind) for name in kinds) else None
            for kind in schema.types
        ]
        """Each column's Arrow type, if Arrow can cast it to text and back."""
        head = list(itertools.islice(self._cells(), SEARCHED_LINES))
        self._smiles = find_smiles_column(self.columns, head, smiles_column)

    def _cells(self) -> Iterator[list[str]]:
        from pyarrow import parquet

        # Without a buffer size, Arrow would read each row group whole.
        options = {"buffer_size": 2**20, "pre_buffer": False}
        with _reading("a Parquet file"), parquet.ParquetFile(self._path, **options) as file:
            for i, batch in enumerate(file.iter_batches(_PARQUET_BATCH, use_threads=False)):
                self.fraction_read = i * _PARQUET_BATCH / file.metadata.num_rows
                columns = [
                    (column.cast("string") if kind else column).to_pylist()
                    for column, kind in zip(batch.columns, self.types, strict=True)
                ]
                yield from (list(map(to_text, values)) for values in zip(*columns, strict=True))


class WorkbookReader:
    """The one sheet of an .xlsx file that has molecules. A formula gives its stored result."""

    def __init__(self, path: Path, smiles_column: str | None) -> None:
        self._path, self.fraction_read = path, 0.0
        with self._open() as book:
            heads = {
                sheet.title: list(itertools.islice(self._cells(sheet), SEARCHED_LINES))
                for sheet in book.worksheets
            }
        headers, errors = {}, []
        for title, head in heads.items():
            try:
                tables = {",": head}
                header = find_header(tables, smiles_column)
                headers[title] = header or find_molecules(tables, smiles_column)
            except ValueError as error:
                errors.append(f"sheet {title!r}: {error}")
        if len(headers) > 1:
            raise ValueError(f"the sheets {list(headers)} all have molecules; save one by itself")
        if not headers:
            raise ValueError("; ".join(errors))
        ((self._title, self._header),) = headers.items()
        self.columns = self._header.columns

    @contextmanager
    def _open(self) -> Iterator[Any]:
        from openpyxl import load_workbook

        with self._path.open("rb") as file, _reading("an .xlsx workbook"):
            with closing(load_workbook(file, read_only=True, data_only=True)) as book:
                yield book

    def _cells(self, sheet: Any) -> Iterator[list[str]]:
        rows, width = sheet.max_row or float("inf"), sheet.max_column or 0
        sheet.reset_dimensions()  # some programs record too small a size, which would cut rows off
        for i, values in enumerate(sheet.iter_rows(values_only=True)):
            self.fraction_read = i / rows
            yield [to_text(value).strip() for value in values] + [""] * (width - len(values))

    def __iter__(self) -> Iterator[Row]:
        with self._open() as book:
            for number, cells in enumerate(self._cells(book[self._title]), 1):
                if number > self._header.lines and any(cells):
                    yield Row.of_table(number, cells, len(self.columns), self._header.smiles)
