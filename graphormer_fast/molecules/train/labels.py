"""Reads labels as laboratories and spreadsheets write them.

What a cell means can depend on its column: "-" is a grade beside "+", and otherwise a gap. So the
functions for a column take all its distinct cells.
"""

import math
import re
import unicodedata
from collections.abc import Collection

import numpy as np

_MISSING = re.compile(
    r"|[-?.]|--+|nan|null|<na>|#?n[./]?a\.?|n[./]?[dt]\.?|not (available|determined|tested)|missing"
    r"|#(div/0|num|value|ref|null)!|#name\?"
)
_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0, "none": math.nan}
_DASHES = dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2014\u2212"), "-")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_NUMBER = r"[+-]?(\d+[{0}]?\d*|[{0}]\d+)(e[+-]?\d+)?"
_LARGEST = float(np.finfo(np.float32).max)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GRADE = re.compile(r"[-+\u00b1/() ]+")
_POSITIVE_GRADE = re.compile(r"[\d(-]*/?[+\u00b1][-+/)]*")
# For a binary target. A word is also positive beside its own negation, as in "non-toxic".
_POSITIVE = re.compile(r"\+|y|t|yes|true|pos(itive)?|active|high|hit|pass")
_NEGATIVE = re.compile(r"-|n|f|no|false|neg(ative)?|inactive|low|decoy|fail")
_NEGATIONS = ("non", "not", "no", "in", "im", "un")


def _plain(cell: str) -> str:
    """The cell without differences in letter case, spacing, or the kind of dash."""
    text = unicodedata.normalize("NFC", cell).translate(_DASHES).translate(_FULL_WIDTH)
    return " ".join(text.casefold().split())


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(_plain(cell)))


def decimal_mark(cells: Collection[str], delimiter: str | None) -> str:
    """A column's decimal mark. "1,234" proves nothing, unless semicolons separate the cells."""
    comma_number = re.compile(_NUMBER.format(","))
    with_comma = (cell for cell in cells if "," in cell and comma_number.fullmatch(_plain(cell)))
    is_decimal = (delimiter == ";" or not _THOUSANDS.fullmatch(_plain(x)) for x in with_comma)
    return "," if any(is_decimal) else "."


def read_number(cell: str, decimal: str) -> float:
    """NaN for a missing label. Raises ValueError with the cause for anything else but a number."""
    text = _plain(cell)
    if _MISSING.fullmatch(text):
        return math.nan
    if text in _WORDS:
        return _WORDS[text]
    if re.fullmatch(_NUMBER.format(decimal), text):
        value = float(text.replace(decimal, "."))
        if abs(value) > _LARGEST:
            raise ValueError(f"{cell!r} is too large for float32")
        return value
    other = ",."[decimal == ","]
    if re.match("[<>\u2264\u2265]", text):
        raise ValueError(
            f"{cell!r} is a censored value: a bound, not a measurement. Empty the cell to leave "
            "it out, or write the number to train on"
        )
    if re.fullmatch(_NUMBER.format(other), text):
        raise ValueError(
            f"{cell!r} is not a number if the column's decimal mark is {decimal!r}; pass --decimal "
            f"{other} or, if the mark groups thousands, remove it"
        )
    if text.lstrip("+-") in ("inf", "infinity", "\u221e"):
        raise ValueError(f"{cell!r} is not finite. Empty the cell to leave it out")
    if re.search(r"\d", text):
        raise ValueError(f"{cell!r} is not a plain number; remove units, ranges and separators")
    raise ValueError(f"{cell!r} is not a number; if it names a class, pass --task multiclass")


def refuse_truth(cell: str) -> float:
    """For a column of amounts, in which "no" is no 0."""
    if _WORDS.get(_plain(cell)) in (0, 1):
        raise ValueError(f"{cell!r} stands among amounts. Write a number, or empty the cell")
    return 0


def read_classes(cells: Collection[str], decimal: str) -> dict[str, str | None]:
    """Each cell's class, or None for a missing label. A class is named as it is first spelled.

    "2" and "2.0" are one class, and so are "Low" and "low".
    """
    plain = {cell: _plain(cell) for cell in cells}
    has_grades = any(_POSITIVE_GRADE.fullmatch(text) for text in plain.values())
    names: dict[str, str] = {}
    classes: dict[str, str | None] = {}
    for cell, text in plain.items():
        if _MISSING.fullmatch(text) and not (has_grades and _GRADE.fullmatch(text)):
            classes[cell] = None
        elif re.fullmatch(_NUMBER.format(decimal), text):
            classes[cell] = repr(read_number(cell, decimal) + 0.0).removesuffix(".0")
        else:
            classes[cell] = names.setdefault(text, cell)
    return classes


def class_order(name: str) -> tuple[bool, float, str]:
    """A key that sorts numbers by value, and then words."""
    is_number = bool(re.fullmatch(_NUMBER.format("."), name))
    return not is_number, float(name) if is_number else 0, name


def two_words(cells: Collection[str]) -> dict[str, str | None] | None:
    """As `read_classes`, if the column holds exactly two words apart from its missing labels."""
    if any(re.search(r"\d", cell) and not is_missing(cell) for cell in cells):
        return None
    classes = read_classes(cells, ".")
    return classes if len(set(classes.values()) - {None}) == 2 else None


def positive_word(words: Collection[str]) -> str | None:
    """Which of two words is a binary target's 1, if the words themselves tell."""
    first, second = words
    for word, other in ((first, second), (second, first)):
        yes, no = _plain(word), _plain(other)
        negations = [re.sub("[-_ ]", "", prefix + yes) for prefix in _NEGATIONS]
        if (
            (_POSITIVE.fullmatch(yes) and _NEGATIVE.fullmatch(no))
            or re.sub("[-_ ]", "", no) in negations
            or (yes.endswith("+") and no == f"{yes[:-1]}-")
        ):
            return word
    return None
