"""CSV and TSV."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from .header import Header
from .row import Row, is_molecule
from .text import LINE_LIMIT, RECORD_LIMIT, Lines

csv.field_size_limit(max(csv.field_size_limit(), 2 * LINE_LIMIT))
# Databases dump these without quoting, so that a quote there may be just a character.
_SELDOM_QUOTED = "\t|"


def table_rows(source: Lines, header: Header) -> Iterator[Row]:
    skipped, delimiter, columns, smiles = header
    lines = itertools.islice(source, skipped, None)
    unread: list[str] = []  # lines that were read ahead, the next one last

    def take() -> str | None:
        return unread.pop() if unread else next(lines, None)

    number, names = skipped + 1, set(columns)
    for line in iter(take, None):
        taken, cells, problem = [line], None, ""
        try:
            cells = _quoted_cells(header, taken, iter(take, None)) if '"' in line else None
        except csv.Error as error:
            problem = "" if delimiter in _SELDOM_QUOTED else f"unbalanced quotes ({error})"
        if cells is None:
            cells = line.split(delimiter)
            unread += taken[:0:-1]
            del taken[1:]
        cells = [cell.strip() for cell in cells]
        if cells != columns and set(cells) == names:
            raise ValueError(f"line {number} is a second header, with the columns in another order")
        # "" is how pandas and R write a missing value.
        if any(cells) or '"' in line:
            row = Row.of_table(number, cells, len(columns), smiles)
            row.problem = problem or row.problem
            yield row
        number += len(taken)


def _quoted_cells(header: Header, taken: list[str], more: Iterator[str]) -> list[str] | None:
    """The cells of the row that begins with `taken[0]`, or None if its quotes are plain text.

    Appends the further lines that it reads to `taken`. Raises csv.Error for unbalanced quotes.
    """
    _, delimiter, columns, smiles = header

    def record() -> Iterator[str]:
        yield taken[0]
        size = len(taken[0])
        for line in more:
            taken.append(line)
            if (size := size + len(line)) > RECORD_LIMIT:
                raise csv.Error(f"the row is past the limit of {RECORD_LIMIT:,} characters")
            yield line

    def is_row(line: str) -> bool:
        cells = line.split(delimiter)
        return len(cells) == len(columns) and is_molecule(cells, smiles)

    def parse(lines: Iterable[str], strict: bool) -> list[str]:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict))

    # Strict parsing finds the faults, but would count spaces after a closing quote as one.
    padding = re.compile(rf'(?<=") +(?={re.escape(delimiter)}|$)')
    parse((padding.sub("", line) for line in record()), strict=True)
    # Two stray quotes can balance, and would swallow the rows between them.
    if len(taken) > 1 and taken[0].count(delimiter) >= len(columns) - 1:
        if delimiter in _SELDOM_QUOTED and any(map(is_row, taken[1:])):
            return None
    return parse(taken, strict=False)
