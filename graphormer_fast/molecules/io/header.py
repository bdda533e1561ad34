"""Finds a table's header, delimiter and SMILES column among its first lines."""

import csv
import re
from typing import NamedTuple

from .row import EXTENSION, is_molecule
from .smi import split_words
from .text import Lines

DELIMITERS = ",\t;|"
SEARCHED_LINES = 50
_SHORT_NAME = re.compile(r"[\w.()-]+( [\w.()-]+)?")


class Header(NamedTuple):
    lines: int
    """How many come before the rows."""
    delimiter: str
    columns: list[str]
    smiles: int


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return split_words(line)
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _matches(cells: list[str], name: str | None) -> tuple[list[int], bool]:
    """The cells that could name the SMILES column, and whether they do so exactly."""
    names = [cell.lstrip("# ").casefold() for cell in cells]
    exact = [i for i, cell in enumerate(cells) if cell == name] or [
        i for i, cell in enumerate(names) if cell == (name or "smiles").casefold()
    ]
    if exact or name:
        return exact, True
    return [i for i, x in enumerate(names) if "smiles" in x and _SHORT_NAME.fullmatch(x)], False


def _count_molecules(rows: list[list[str]], column: int) -> int:
    return sum(is_molecule(row, column) for row in rows)


def _may_head_a_smi_file(table: list[list[str]], index: int, column: int, fits: bool) -> bool:
    """Most have no header, and the word may as well be in a comment or a molecule's name."""
    cells = table[index]
    is_comment = len(cells) == 1 and cells[0].startswith("# ")
    is_row = is_molecule(split_words(cells[column]), 0) or _count_molecules(table[:index], 0)
    return (fits or (column == 0 and " " not in cells[0])) and not (is_comment or is_row)


def find_header(
    source: Lines, head: list[str], name: str | None, delimiters: str, is_smi: bool
) -> Header | None:
    """A line that names the column, at best with molecules below that name."""
    candidates = []
    for delimiter in delimiters:
        table = [_cells(line, delimiter) for line in head]
        for index, cells in enumerate(table):
            found, exact = _matches(cells, name)
            if not found:
                continue
            below = table[index + 1 :]
            fits = any(is_molecule(row, i) for row in below for i in found)
            if name and name.isdecimal():  # a name, or a position?
                by_name, by_position = (
                    _count_molecules(below, i) for i in (found[0], int(name) - 1)
                )
                plausible = fits and by_name >= by_position
            elif is_smi and not name:
                plausible = _may_head_a_smi_file(table, index, found[0], fits)
            else:  # in a row of data, a compound's name may contain the word
                plausible = exact or fits or not is_molecule(cells, 0)
            if plausible:
                # A title has one cell, and words split at spaces only if nothing else does.
                is_title = sum(map(bool, cells)) < 2
                rank = (not fits, is_title, delimiter == " ", not exact, index)
                candidates.append((rank, index, delimiter, cells, found))
    if not candidates:
        return None
    _, index, delimiter, cells, found = min(candidates, key=lambda candidate: candidate[0])
    if len(found) > 1:
        raise source.error(
            index + 1,
            f"{[cells[i] for i in found]} could each be the SMILES column; choose one with "
            "--smiles-column",
        )
    return Header(index + 1, delimiter, cells, found[0])


def number_columns(source: Lines, head: list[str], name: str | None, delimiters: str) -> Header:
    """For a table without a header."""
    first = next((line.strip("\n") for line in head if line.strip()), "")
    if name is None or not name.isdecimal():
        raise ValueError(
            f"{source.path}: no column is named {name or 'smiles'!r}; the file starts with "
            f"{first.strip()[:80]!r}. Give the column's name, or its number if there is no "
            "header, with --smiles-column"
        )
    bare = re.sub(rf'"[^"]*"|{EXTENSION}', "", first)
    present = [d for d in delimiters if d in bare and d != " "]
    if len(present) > 1:  # a name may have a comma
        present = [d for d in present if is_molecule(_cells(first, d), int(name) - 1)] or present
    if len(present) > 1:
        raise ValueError(f"{source.path}: {present} could each be the delimiter; use --delimiter")
    delimiter = present[0] if present else " " if " " in delimiters else delimiters[0]
    count = len(_cells(first, delimiter))
    if not 1 <= int(name) <= count:
        raise ValueError(f"{source.path}: --smiles-column {name} is not between 1 and {count}")
    return Header(0, delimiter, [f"column_{i + 1}" for i in range(count)], int(name) - 1)
