"""The lines of a text file, whatever its compression and encoding."""

import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

# In characters. A record is an SDF record, or a table row with line breaks in quoted cells.
LINE_LIMIT, RECORD_LIMIT = 2**20, 2**22
# Stands in for a line past the limit. The readers turn it into a failed row. It has no
# comma, so that no table splits it.
TOO_LONG = f"the line is longer than the limit of {LINE_LIMIT} characters"
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")


def format_suffix(path: Path) -> str:
    """The suffix that names the format: ".csv" for both "a.csv" and "a.CSV.gz"."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


class Lines:
    """Reads the file anew each time it is iterated. Every kind of line end becomes "\\n"."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.fraction_read = 0.0
        self._noted_encoding = False
        try:
            self._encoding = encoding and io.TextIOWrapper(io.BytesIO(), encoding).encoding
        except LookupError:
            raise ValueError(f"--encoding {encoding} is not a known encoding") from None

    def __iter__(self) -> Iterator[str]:
        from xopen import xopen

        size = max(self.path.stat().st_size, 1)
        # Given no name, xopen goes by the content: browsers unpack downloads and leave the .gz.
        with self.path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as raw:
            try:
                stream = io.BufferedReader(cast(io.RawIOBase, xopen(raw, "rb", threads=0)))
                encoding = self._encoding or json.detect_encoding(stream.peek(4))
                with io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
                    for number, line in enumerate(_limited_lines(text), 1):
                        yield line if line.isascii() else self._decode(line, number)
                        if number % 256 == 0:
                            self.fraction_read = raw.tell() / size
            except ImportError:
                raise
            except Exception as error:  # every decompressor has its own exception
                raise ValueError(f"the file is truncated or damaged: {error}") from None

    def _decode(self, line: str, number: int) -> str:
        """Line by line, so that one stray byte does not change how the other lines are read."""
        from bs4 import UnicodeDammit

        raw = line.encode(errors="surrogateescape")
        decoded = UnicodeDammit(raw, ["utf-8", "cp1252", "latin-1"])
        if decoded.original_encoding != "utf-8" and not self._noted_encoding:
            self._noted_encoding = True
            print(
                f"{self.path}, line {number} is not {self._encoding or 'UTF-8'}. Such lines are "
                "read as cp1252, which Excel writes; --encoding names another encoding",
                file=sys.stderr,
            )
        # Each part of a concatenated file may begin with a byte order mark.
        return str(decoded.unicode_markup).lstrip("\ufeff")


def _limited_lines(text: io.TextIOWrapper) -> Iterator[str]:
    while line := text.readline(LINE_LIMIT + 1):
        is_too_long = len(line) > LINE_LIMIT + line.endswith("\n")
        while is_too_long and line and not line.endswith("\n"):
            line = text.readline(LINE_LIMIT)
        yield TOO_LONG if is_too_long else line
