"""The table of predictions, and the embeddings."""

import csv
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..config import GraphormerConfig
from ..data.graphs import Array
from .ensemble import Chunk
from .io.files import SDF_SUFFIXES, SMI_SUFFIXES
from .io.text import COMPRESSIONS, format_suffix

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\uff1d", "\uff0b", "\uff0d", "\uff20")
# A number, or signs with nothing to act on, such as the relation "=" or the grade "++".
_HARMLESS = re.compile(r"[+-][\d.,]+([eE][+-]?\d+)?%?|[-+=<>@/~ ]+")
_NOT_TABLES = (*SDF_SUFFIXES, *SMI_SUFFIXES, ".xlsx", ".xls", ".json", ".parquet", ".npy", ".zip")


def as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    runs = cell.startswith(_FORMULA_STARTS) and not _HARMLESS.fullmatch(cell)
    return f"'{cell}" if runs else cell


def _renamed(names: list[str], taken: list[str], prefix: str) -> list[str]:
    result: list[str] = []
    for original in names:
        name = original
        while name in taken or (name != original and name in names + result):
            name = f"{prefix}_{name}"
        if name != original:
            print(f"the {prefix} column {original!r} is written as {name!r}", file=sys.stderr)
        result.append(name)
    return result


class _Columns:
    """The columns that the models add."""

    def __init__(self, configs: list[GraphormerConfig]) -> None:
        count = configs[0].num_classes
        targets = next((c.target_names for c in configs if c.target_names), None)
        self._classes = next((c.class_names for c in configs if c.class_names), None)
        if self._classes:
            target = targets[0] if targets else "prediction"
            choice, outputs = [target], [f"{target}_{name}" for name in self._classes]
        else:
            numbered = ["prediction"] if count == 1 else [f"prediction_{i}" for i in range(count)]
            choice, outputs = [], list(targets or numbered)
        spreads = ["std"] if count == 1 else [f"{name}_std" for name in outputs]
        last = [*(spreads if len(configs) > 1 else []), "error"]
        self.names = _renamed(choice + outputs, last, "predicted") + last

    def cells(self, predictions: Array, errors: list[str]) -> Iterator[list[str]]:
        """`predictions` is [models, rows, outputs]."""
        mean = predictions.mean(0)
        figures = np.hstack([mean, predictions.std(0)]) if len(predictions) > 1 else mean
        for values, best, error in zip(figures.tolist(), mean.argmax(1), errors, strict=True):
            cells = [as_text(self._classes[best])] if self._classes else []
            cells += [f"{value:.8g}" for value in values]
            yield [*([""] * len(cells) if error else cells), as_text(error)]


@contextmanager
def table_writer(
    path: Path, named: Path, columns: list[str], configs: list[GraphormerConfig]
) -> Iterator[Callable[[Chunk], None]]:
    """Yields a function that appends rows to `path`, in the format that `named` suggests."""
    from xopen import xopen

    suffix, last = format_suffix(named), named.suffix.lower()
    if suffix in _NOT_TABLES:
        raise ValueError(f"--output {named}: predictions are written as .csv or .tsv, not {suffix}")
    added = _Columns(configs)
    compression = last[1:] if last in COMPRESSIONS else None
    with xopen(path, "wt", threads=0, newline="", format=compression) as file:
        writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\n")
        writer.writerow(map(as_text, _renamed(columns, added.names, "input") + added.names))

        def write(chunk: Chunk) -> None:
            results = added.cells(chunk.predictions, chunk.errors)
            for row, cells in zip(chunk.rows, results, strict=True):
                writer.writerow([*map(as_text, row.cells), *cells])

        yield write


@contextmanager
def embedding_writer(path: Path, width: int) -> Iterator[Callable[[Array], object]]:
    """Yields a function that appends rows to a `.npy` file."""
    with path.open("wb") as file:

        def write_header(rows: int) -> int:
            # NumPy leaves room for the first axis to grow, so both headers have one length.
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(file, header)
            return file.tell()

        start = write_header(0)
        yield lambda states: file.write(states.astype("<f4").tobytes())
        rows = (file.tell() - start) // (4 * width)
        file.seek(0)
        write_header(rows)
