"""Writes a table of predictions as CSV, TSV or Parquet, and embeddings as a `.npy` file."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...data.graphs import Array
from .files import SDF_SUFFIXES, SMI_SUFFIXES
from .text import COMPRESSIONS, format_suffix

_PARQUET_SUFFIXES = (".parquet", ".pq")
_NOT_TABLES = (*SDF_SUFFIXES, *SMI_SUFFIXES, ".xlsx", ".xls", ".json", ".npy", ".zip")
_ROWS_PER_GROUP = 2**15
# A spreadsheet splits a line at its own locale's delimiter, and then ignores the quotes that were
# meant for another. So a formula can begin at a cell's start, or after any other delimiter.
_FORMULAS = {
    delimiter: re.compile(
        rf'(?:^|(?<=[{others}\r\n]))"*[-=+@\uff1d\uff0b\uff0d\uff20][^{others}\r\n]*|^[\t\r]'
    )
    for delimiter, others in {",": ";\t", "\t": ";,"}.items()
}
# A number, a CXSMILES coordinate, or signs with nothing to act on, such as the grade "++".
_HARMLESS = re.compile(r"[+-][\d.,]+([eE][+-]?\d+)?%?|-[\d.]+,[-\d.,]*(\)\|)?|[-+=<>@/~ ]+")

Block = tuple[list[list[str]], list[Array]]
"""Consecutive rows: the cells of each input row, and then each added column's values."""


def defuse(cell: str, delimiter: str = ",") -> str:
    """Puts an apostrophe before whatever a spreadsheet would run as a formula."""
    return _FORMULAS[delimiter].sub(_as_text, cell)


def _as_text(found: re.Match[str]) -> str:
    return found[0] if _HARMLESS.fullmatch(found[0]) else f"'{found[0]}"


def renamed(names: list[str], taken: list[str], prefix: str) -> list[str]:
    """`names`, with a prefix on those that are in `taken`."""
    result: list[str] = []
    for original in names:
        name = original
        while name in taken or (name != original and name in names + result):
            name = f"{prefix}_{name}"
        result.append(name)
    return result


def check_table_name(path: Path) -> None:
    suffix = format_suffix(path)
    if suffix in _NOT_TABLES or (suffix in _PARQUET_SUFFIXES and suffix != path.suffix.lower()):
        raise ValueError(
            f"--output {path}: predictions are written as .csv or .tsv, compressed or not, or as "
            ".parquet"
        )


def write_table(
    path: Path,
    columns: list[str],
    added: dict[str, int | None],
    blocks: Iterable[Block],
    types: Sequence[Any] = (),
) -> None:
    """Writes the input's `columns` and then the `added` ones, in the format that `path` suggests.

    `added` gives each numeric column's significant digits, and None for a column of text.
    `types` are the Arrow types that a Parquet file restores the input's columns to.
    """
    names = renamed(columns, list(added), "input") + list(added)
    padded = (
        ([cells + [""] * (len(columns) - len(cells)) for cells in rows], values)
        for rows, values in blocks
    )
    if format_suffix(path) in _PARQUET_SUFFIXES:
        kinds = [*(types or [None] * len(columns)), *(n and "float64" for n in added.values())]
        _write_parquet(path, names, [kind or "string" for kind in kinds], padded)
    else:
        _write_text(path, names, list(added.values()), padded)


def _write_text(
    path: Path, names: list[str], digits: list[int | None], blocks: Iterable[Block]
) -> None:
    from xopen import xopen

    last, delimiter = path.suffix.lower(), "\t" if format_suffix(path) == ".tsv" else ","
    compression = last[1:] if last in COMPRESSIONS else None
    with xopen(path, "wt", threads=0, newline="", format=compression) as file:
        # Before Python 3.13, a cell with a "\r" is quoted only if the lines end with one too.
        lines: Any = SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))
        writer = csv.writer(lines, delimiter=delimiter, lineterminator="\r\n")
        writer.writerow([defuse(name, delimiter) for name in names])
        for rows, values in blocks:
            texts = [
                [f"{x:.{n}g}" if x == x else "" for x in column.tolist()]
                if n
                else [defuse(x, delimiter) for x in column]
                for column, n in zip(values, digits, strict=True)
            ]
            for cells, *more in zip(rows, *texts, strict=True):
                writer.writerow([defuse(cell, delimiter) for cell in cells] + more)


def _write_parquet(path: Path, names: list[str], kinds: list[Any], blocks: Iterable[Block]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    schema, group = pa.schema(zip(names, kinds, strict=True)), []
    with parquet.ParquetWriter(path, schema) as writer:
        for rows, values in blocks:
            cells = [[cell or None for cell in column] for column in zip(*rows, strict=True)]
            arrays = [pa.array(column, from_pandas=True) for column in (*cells, *values)]
            group.append(pa.table(arrays, names).cast(schema))
            if sum(map(len, group)) >= _ROWS_PER_GROUP:
                writer.write_table(pa.concat_tables(group))
                group.clear()
        if group:
            writer.write_table(pa.concat_tables(group))


def write_embeddings(path: Path, shape: tuple[int, int], blocks: Iterator[Array]) -> None:
    """Writes a float32 array of this shape, from blocks of its rows."""
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for block in blocks:
            file.write(block.astype("<f4").tobytes())
