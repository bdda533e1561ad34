"""`.smi` and CXSMILES files, whose cells are separated by white space."""

import itertools
import re
from collections.abc import Iterator

from .row import EXTENSION, Row
from .text import TOO_LONG, Lines

_QUOTED = r'"(?:[^"]|"")*"'
_WORD = re.compile(rf"{_QUOTED}(?!\S)|\S+(?: *{EXTENSION})?")
# No SMILES has a comma, semicolon or bar, so any of them can end one.
_SMILES_AND_NAME = re.compile(
    rf"({_QUOTED}|[^\s,;|]*(?: *{EXTENSION})?)\s*[,;|]?\s*(.*)", re.DOTALL
)


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip() if re.fullmatch(_QUOTED, cell) else cell


def split_words(line: str) -> list[str]:
    """A quoted text is one word, and so is a SMILES with its extension."""
    return list(map(_unquote, _WORD.findall(line)))


def split_smiles_and_name(line: str) -> list[str]:
    """The SMILES that a line begins with, and the rest of the line."""
    parts = _SMILES_AND_NAME.fullmatch(line.strip())
    return list(map(_unquote, parts.groups())) if parts else split_words(line)


def smi_rows(source: Lines, columns: list[str], smiles: int, skipped: int) -> Iterator[Row]:
    """`smiles` is the index of the SMILES column, and `skipped` counts the lines above the rows."""
    # With more columns, nothing would tell which of them a name's spaces belong to.
    name_takes_the_rest = len(columns) == 2 and smiles == 0
    for number, line in itertools.islice(enumerate(source, 1), skipped, None):
        line = line.strip()
        if not line.strip(",;") or line.startswith("#"):
            continue
        split = split_smiles_and_name if name_takes_the_rest else split_words
        cells = [line] if line == TOO_LONG else split(line)
        yield Row.of_table(number, cells, len(columns), smiles)
