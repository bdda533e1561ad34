"""Finds a table's header, delimiter and SMILES column among its first lines."""

import csv
import re
from typing import NamedTuple

from .row import is_molecule
from .smi import split_words

DELIMITERS = ",\t;|"
SEARCHED_LINES = 50
_SHORT_NAME = re.compile(r"[\w.()-]+( [\w.()-]+)?")
_OTHER_NAMES = re.compile(r".*smiles.*|smi|mol|molecules?|structures?|compounds?|drug", re.I)
# Text that is no attempt at a SMILES: it has a letter or a space that none has outside brackets.
_WORDS = re.compile(r"[^\[\]]*[^\W\dBCNOPSFIHbcnopslr][^\[\]]*|.* .*")

Table = list[list[str]]


class Header(NamedTuple):
    lines: int
    """The number of lines before the first row."""
    delimiter: str
    columns: list[str]
    smiles: int
    """The index of the SMILES column."""


def split_cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return split_words(line)
    cells = next(csv.reader([line.replace("\0", " ")], delimiter=delimiter, skipinitialspace=True))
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


def _count_molecules(rows: Table, column: int) -> int:
    return sum(is_molecule(row, column) for row in rows)


def _is_row(cells: list[str]) -> bool:
    return any(cells) and not cells[0].startswith("#")


def molecule_columns(table: Table) -> list[int]:
    """The columns in which at least half of the rows have a valid SMILES."""
    rows = list(filter(_is_row, table))
    width = max(map(len, rows), default=0)
    return [i for i in range(width) if 2 * _count_molecules(rows, i) >= len(rows)]


def _only(found: list[int], names: list[str]) -> int:
    if len(found) > 1:
        raise ValueError(
            f"{[names[i] for i in found]} could each be the SMILES column; choose one with "
            "--smiles-column"
        )
    return found[0]


def _may_head_a_smi_file(table: Table, index: int, column: int, fits: bool) -> bool:
    """Most .smi files have no header, and "smiles" may as well be in a molecule's name."""
    cells = table[index]
    is_row = is_molecule(split_words(cells[column]), 0) or _count_molecules(table[:index], 0)
    return (fits or (column == 0 and " " not in cells[0])) and not is_row


def find_header(tables: dict[str, Table], name: str | None, is_smi: bool = False) -> Header | None:
    """The line that names the SMILES column, preferably with molecules below that name.

    `tables` holds the first lines as each delimiter splits them. `name` is the user's choice.
    """
    candidates = []
    for delimiter, table in tables.items():
        for index, cells in enumerate(table):
            found, exact = _matches(cells, name)
            if not found or (len(cells) == 1 and cells[0].startswith("# ")):
                continue
            below = table[index + 1 :]
            fits = any(is_molecule(row, i) for row in below for i in found)
            longer = [row for row in below if len(row) == len(cells) + 1]
            if not fits and any(is_molecule(row, i + 1) for row in longer for i in found):
                # R's write.table gives the row names no header cell.
                cells, found, fits = ["row_name", *cells], [i + 1 for i in found], True
                plausible = True
            elif name and name.isdecimal():  # a name, or a position?
                by_name, by_position = (
                    _count_molecules(below, i) for i in (found[0], int(name) - 1)
                )
                plausible = fits and by_name >= by_position
            elif (is_smi or delimiter == " ") and not name:
                plausible = _may_head_a_smi_file(table, index, found[0], fits)
            else:  # in a row of data, a compound's name may contain the word
                plausible = exact or fits or not is_molecule(cells, 0)
            is_unlikely = delimiter == " " and not is_smi and len(tables) > 1
            if plausible and (fits or not is_unlikely):
                # A title has one cell, and words split at spaces only if nothing else does.
                is_title = sum(map(bool, cells)) < 2
                rank = (not fits, is_unlikely, is_title, delimiter == " ", not exact, index)
                candidates.append((rank, index, delimiter, cells, found))
    if not candidates:
        return None
    _, index, delimiter, cells, found = min(candidates, key=lambda candidate: candidate[0])
    return Header(index + 1, delimiter, cells, _only(found, cells))


def find_molecules(tables: dict[str, Table], name: str | None) -> Header:
    """For a table in which no line names the SMILES column: goes by the cells, or by a number."""
    chosen = int(name) - 1 if name and name.isdecimal() else None
    options = []
    for delimiter, table in tables.items():
        rows = [i for i, cells in enumerate(table) if _is_row(cells)]
        widths = [len(table[i]) for i in rows] or [0]
        width = max(widths, key=widths.count)
        found = molecule_columns(table) if name is None else []
        if chosen is not None and 0 <= chosen < width:
            found = [chosen]
        if found:
            # A CXSMILES has bars and a space, so on a tie the other delimiters win.
            rank = (_count_molecules(table, found[0]), -"| ".find(delimiter), width)
            options.append((rank, delimiter, rows, width, found))
    if not options:
        delimiter, table = next(iter(tables.items()))
        start = next((delimiter.join(cells) for cells in table if any(cells)), "")
        raise ValueError(
            f"no column is named {name or 'smiles'!r}{'' if name else ' or holds SMILES'}; the "
            f"table starts with {start[:80]!r}. Give the column's name, or its number if there is "
            "no header, with --smiles-column"
        )
    _, delimiter, rows, width, found = max(options, key=lambda option: option[0])
    table, width = tables[delimiter], max(width, found[-1] + 1)
    column = _only(found, [str(i + 1) for i in range(width)])
    numbered = [f"column_{i + 1}" for i in range(width)]
    for index in rows:
        cells = table[index]
        cell = "".join(cells[column : column + 1])
        if is_molecule(cells, column) or (cell and not _WORDS.fullmatch(cell)):
            return Header(index, delimiter, numbered, column)
        if len(cells) == width and _OTHER_NAMES.fullmatch(cell) and " " not in cell:
            return Header(index + 1, delimiter, cells, column)
        is_title = sum(map(bool, cells)) == 1 and (width > 1 or " " in cell)
        if chosen is not None and not is_title:
            return Header(index, delimiter, numbered, column)
        if not is_title:
            raise ValueError(
                f"line {index + 1} may be a header, or a row without a valid SMILES. Pass "
                f"--smiles-column {cell!r} for the first, or --smiles-column {column + 1}"
            )
    return Header(0, delimiter, numbered, column)


def find_smiles_column(columns: list[str], rows: Table, name: str | None) -> int:
    """For a table whose column names are known, such as a Parquet file's."""
    found = _matches(columns, name)[0] or ([] if name else molecule_columns(rows))
    if not found:
        raise ValueError(
            f"no column is named {name or 'smiles'!r} among {columns}; name one with "
            "--smiles-column"
        )
    return _only(found, columns)
