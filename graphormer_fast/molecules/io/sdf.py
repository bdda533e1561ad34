"""SDF and molfiles. This cuts the records apart and reads their fields; RDKit reads the atoms."""

import itertools
import re
from collections.abc import Iterator

from .row import Row
from .text import RECORD_LIMIT, TOO_LONG, Lines

_TABLE_END = "M  END"
_COUNTS_LINE = re.compile(r"[ \d]{6,}V[23]000")
# The second of a record's three header lines, which says whether its coordinates are 2D or 3D.
_PROGRAM_LINE = re.compile(r".{20}[23]D")
# A field's header gives its name in angle brackets, or else only a field number.
_FIELD_HEADER = re.compile(r"\s*>[^<]*<(.*)>.*|\s*>\s*(DT\d+)\b.*")
_BOUND = re.compile(r">\s*=?\s*-?[\d.]")


class SdfReader:
    """A `Reader` whose columns are the title and every field that any record has.

    They are known only once the whole file has been read. A row that is read before then lacks
    the cells of the fields that first appear after it.
    """

    delimiter, types = None, ()

    def __init__(self, source: Lines) -> None:
        self._source = source
        self._fields: dict[str, None] = {}
        self._has_all_fields = False

    @property
    def columns(self) -> list[str]:
        if not self._has_all_fields:
            for _ in self.rows():
                pass
        free = (name for n in itertools.count(2) if (name := f"title_{n}") not in self._fields)
        return ["title", *(next(free) if name == "title" else name for name in self._fields)]

    def rows(self) -> Iterator[Row]:
        for number, record, problem in self._records():
            counts = next((i for i, line in enumerate(record) if _COUNTS_LINE.match(line)), 3)
            header, body = _three_lines(record[:counts]), record[counts:]
            if _TABLE_END in body:
                end = body.index(_TABLE_END) + 1
            else:  # the lines that give the charges may have been lost with it
                end = next((i for i, line in enumerate(body) if line[:1] == ">"), len(body))
                problem = problem or f"the record has no {_TABLE_END!r} line"
            if _TABLE_END in body[end:] and not any(map(_COUNTS_LINE.match, body[end:])):
                problem = "the record holds several molecules: a '$$$$' line is missing"
            fields = _read_fields(body[end:])
            self._fields |= dict.fromkeys(fields)
            cells = [header[0].strip(), *(fields.get(name, "") for name in self._fields)]
            yield Row(number, cells, "\n".join([*header, *body[:end], ""]), True, problem)
        self._has_all_fields = True

    def _records(self) -> Iterator[tuple[int, list[str], str]]:
        """Each record's first line number, its lines, and its problem if it is too long."""
        record: list[str] = []
        first, size, has_counts = 1, 0, False
        for number, line in enumerate(itertools.chain(self._source, ["$$$$"]), 1):
            size += RECORD_LIMIT + 1 if line is TOO_LONG else len(line)
            line = line.rstrip()
            if line.lstrip().startswith("$$$$"):
                too_long = f"the record or one of its lines is past the limit of {RECORD_LIMIT:,}"
                if any(record) or size > RECORD_LIMIT:
                    yield first, record, too_long * (size > RECORD_LIMIT)
                # Files that were joined without a line break have the next title on this line.
                record = [title] if (title := line.lstrip().lstrip("$")) else []
                first, size, has_counts = number + (not title), 0, False
            elif size <= RECORD_LIMIT:
                if line.endswith("000") and _COUNTS_LINE.match(line):
                    if has_counts and (start := _next_record_start(record)):
                        yield first, record[:start], ""
                        record, first, size = record[start:], first + start, 0
                    has_counts = True
                record.append(line)


def _next_record_start(record: list[str]) -> int | None:
    """For a second counts line after these lines: the index at which its record begins.

    Concatenated molfiles have no "$$$$" between them. None if the molecule is a field's value.
    """
    if any(map(_FIELD_HEADER.fullmatch, record[-4:-2])):
        return None
    after_table = (len(record) - i for i in (0, 1, 2) if record[-1 - i :][0] == _TABLE_END)
    return next(after_table, max(len(record) - 3, 1))


def _three_lines(header: list[str]) -> list[str]:
    """The title, program and comment lines that RDKit expects, from a header of any length."""
    if len(header) == 3:
        return header
    program = next((i for i, line in enumerate(header) if _PROGRAM_LINE.match(line)), len(header))
    return [next(filter(None, header[:program]), ""), "".join(header[program : program + 1]), ""]


def _read_fields(lines: list[str]) -> dict[str, str]:
    """A value runs up to the next header, blank lines included. A repeated field continues."""
    values: dict[str, list[str]] = {}
    name = "unnamed"
    for line in lines:
        # Right below a header, ">10 <LOQ>" is a value, although it has the form of a header.
        is_value = values.get(name) == [] and _BOUND.match(line)
        if not is_value and (header := _FIELD_HEADER.fullmatch(line)):
            name = header[1] or header[2] or "unnamed"
            values.setdefault(name, [])
        elif line or name in values:
            values.setdefault(name, []).append(line)
    return {name: "\n".join(value).strip() for name, value in values.items()}
