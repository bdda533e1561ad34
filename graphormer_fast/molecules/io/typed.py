"""Tables whose cells have types: Parquet files, Excel workbooks and columns in memory.

Their cells become text, so that the rest of the package treats all formats alike.
"""

import datetime
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from ..chem import rdkit_chem
from .header import SEARCHED_LINES, find_header, find_molecules, find_smiles_column
from .row import Reader, Row
from .text import Lines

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


def _reader(columns: list[str], cells: Callable[[], Iterator[Any]], name: str | None) -> Reader:
    """`cells` yields each row's values. A row's `line` is its position."""
    head = [list(map(to_text, values)) for values in itertools.islice(cells(), SEARCHED_LINES)]
    smiles = find_smiles_column(columns, head, name)

    def rows() -> Iterator[Row]:
        for number, values in enumerate(cells(), 1):
            yield Row.of_table(number, list(map(to_text, values)), len(columns), smiles)

    return Reader(columns, rows)


def open_columns(table: Any, smiles_column: str | None) -> Reader:
    """A pandas DataFrame, or a mapping from names to columns."""
    names, columns = [str(name) for name, _ in table.items()], [x for _, x in table.items()]
    if len(lengths := set(map(len, columns))) > 1:
        raise ValueError(f"the columns have different lengths: {sorted(lengths)}")
    return _reader(names, lambda: zip(*columns, strict=True), smiles_column)


def open_parquet(source: Lines, smiles_column: str | None) -> Reader:
    import pyarrow as pa
    from pyarrow import parquet

    with _reading("a Parquet file"):
        schema = parquet.read_schema(source.path)
    kinds = "integer floating boolean decimal date timestamp".split()
    tests = [getattr(pa.types, f"is_{name}") for name in kinds]
    types = [kind if any(test(kind) for test in tests) else None for kind in schema.types]

    def cells() -> Iterator[Any]:
        # Without a buffer size, Arrow would read each row group whole.
        options = {"buffer_size": 2**20, "pre_buffer": False}
        with _reading("a Parquet file"), parquet.ParquetFile(source.path, **options) as file:
            for i, batch in enumerate(file.iter_batches(_PARQUET_BATCH, use_threads=False)):
                source.fraction_read = i * _PARQUET_BATCH / file.metadata.num_rows
                columns = [
                    (column.cast("string") if kind else column).to_pylist()
                    for column, kind in zip(batch.columns, types, strict=True)
                ]
                yield from zip(*columns, strict=True)

    return _reader(schema.names, cells, smiles_column)._replace(types=types)


def open_workbook(source: Lines, smiles_column: str | None) -> Reader:
    """The one sheet of an .xlsx file that has molecules. A formula gives its stored result."""
    from openpyxl import load_workbook

    @contextmanager
    def opened() -> Iterator[Any]:
        with source.path.open("rb") as file, _reading("an .xlsx workbook"):
            with closing(load_workbook(file, read_only=True, data_only=True)) as book:
                yield book

    def cells(sheet: Any) -> Iterator[list[str]]:
        rows, width = sheet.max_row or float("inf"), sheet.max_column or 0
        sheet.reset_dimensions()  # some programs record too small a size, which would cut rows off
        for i, values in enumerate(sheet.iter_rows(values_only=True)):
            source.fraction_read = i / rows
            yield [to_text(value).strip() for value in values] + [""] * (width - len(values))

    headers, errors = {}, []
    with opened() as book:
        heads = {x.title: list(itertools.islice(cells(x), SEARCHED_LINES)) for x in book.worksheets}
    for title, head in heads.items():
        try:
            header = find_header({",": head}, smiles_column)
            headers[title] = header or find_molecules({",": head}, smiles_column)
        except ValueError as error:
            errors.append(f"sheet {title!r}: {error}")
    if len(headers) > 1:
        raise ValueError(f"the sheets {list(headers)} all have molecules; save one by itself")
    if not headers:
        raise ValueError("; ".join(errors))
    title, (skipped, _, columns, smiles) = headers.popitem()

    def rows() -> Iterator[Row]:
        with opened() as book:
            for number, texts in enumerate(cells(book[title]), 1):
                if number > skipped and any(texts):
                    yield Row.of_table(number, texts, len(columns), smiles)

    return Reader(columns, rows)
