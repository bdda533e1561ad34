"""A file's lines, whatever its compression and Unicode encoding."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import cast

# In characters. A record is an SDF's, or a table's row with line breaks in quoted cells.
LINE_LIMIT, RECORD_LIMIT = 2**20, 2**22
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")


def format_suffix(path: Path) -> str:
    """The suffix before that of the compression."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


class Lines:
    """To iterate as often as needed. Line ends become "\\n"."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.fraction_read = 0.0
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file")
        try:
            self._encoding = encoding and io.TextIOWrapper(io.BytesIO(), encoding).encoding
        except LookupError:
            raise ValueError(f"--encoding {encoding} is not a known encoding") from None

    def error(self, line: int, problem: str) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {problem}")

    def __iter__(self) -> Iterator[str]:
        for number, line in enumerate(self._read(), 1):
            if len(line) > LINE_LIMIT + line.endswith("\n"):
                raise self.error(
                    number, f"it is longer than the limit of {LINE_LIMIT:,} characters"
                )
            yield line.lstrip("\ufeff")  # each part of a concatenated file may have a mark

    def _read(self) -> Iterator[str]:
        try:
            from xopen import xopen
        except ImportError as error:
            raise ImportError("files need xopen: pip install 'graphormer-fast[chem]'") from error
        number, size = 1, max(self.path.stat().st_size, 1)
        # Given no name, xopen goes by the content: browsers unpack downloads and leave the .gz.
        with self.path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as raw:
            try:
                stream = io.BufferedReader(cast(io.RawIOBase, xopen(raw, "rb", threads=0)))
                encoding = self._encoding or json.detect_encoding(stream.peek(4))
                with io.TextIOWrapper(stream, encoding) as text:
                    while line := text.readline(LINE_LIMIT + 1):
                        yield line
                        number += 1
                        if number % 256 == 0:
                            self.fraction_read = raw.tell() / size
            except UnicodeDecodeError as error:
                raise self.error(
                    number + error.object.count(b"\n", 0, error.start),
                    f"this is not {error.encoding} text. Name its encoding with --encoding (Excel "
                    "on Windows writes cp1252), or save a workbook or an archive as CSV",
                ) from None
            except Exception as error:  # every decompressor has its own
                raise ValueError(f"{self.path} is truncated or damaged: {error}") from None
