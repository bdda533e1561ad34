"""`.smi` and CXSMILES files, whose cells are separated by white space."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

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


@dataclass
class SmiReader:
    source: Lines
    columns: list[str] = field(default_factory=lambda: ["smiles", "name"])
    smiles: int = 0
    """The index of the SMILES column."""
    skipped: int = 0
    """The number of lines before the first row."""

    def __iter__(self) -> Iterator[Row]:
        # With more columns, nothing would tell which of them a name's spaces belong to.
        name_takes_the_rest = len(self.columns) == 2 and self.smiles == 0
        for number, line in itertools.islice(enumerate(self.source, 1), self.skipped, None):
            line = line.strip()
            if not line.strip(",;") or line.startswith("#"):
                continue
            split = split_smiles_and_name if name_takes_the_rest else split_words
            cells = [line] if line == TOO_LONG else split(line)
            yield Row.of_table(number, cells, len(self.columns), self.smiles)
