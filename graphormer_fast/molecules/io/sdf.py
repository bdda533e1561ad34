"""SDF and molfiles. We only cut the records apart; RDKit reads their molecules and properties."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..chem import rdkit_chem
from .row import Row
from .text import RECORD_LIMIT, Lines

_TABLE_END = "M  END\n"
_NO_ATOMS = f"\n\n\n  0  0  0  0  0  0  0  0  0  0999 V2000\n{_TABLE_END}"


def _properties(supplier: Any, data: str) -> dict[str, str]:
    """Read behind an empty molecule: that is quick, and a broken one keeps its properties."""
    with rdkit_chem().rdBase.BlockLogs():
        supplier.SetData(f"{_NO_ATOMS}{data}\n$$$$\n", sanitize=False, strictParsing=False)
        holder = next(supplier)
    names = holder.GetPropNames(includePrivate=True)
    return {name: holder.GetProp(name).strip() for name in names if f"<{name}>" in data}


class SdfReader:
    def __init__(self, source: Lines) -> None:
        self._source = source
        self._names = list(dict.fromkeys(name for *_, found in self._records() for name in found))
        free = (name for n in itertools.count(2) if (name := f"title_{n}") not in self._names)
        self.columns = ["title", *(next(free) if x == "title" else x for x in self._names)]

    def __iter__(self) -> Iterator[Row]:
        for line, table, properties in self._records():
            title = table.partition("\n")[0].strip()
            cells = [title, *(properties.get(name, "") for name in self._names)]
            yield Row(line, cells, table, is_sdf=True)

    def _records(self) -> Iterator[tuple[int, str, dict[str, str]]]:
        """Each record's first line number, connection table and properties."""
        supplier = rdkit_chem().SDMolSupplier()
        supplier.SetProcessPropertyLists(False)
        for line, record in self._cut():
            # The counts line is the fourth; blank lines before the record would move it.
            counts = next(
                (i for i, x in enumerate(record) if x.endswith(("V2000\n", "V3000\n"))), 3
            )
            table, end, data = "".join(record[max(counts - 3, 0) :]).partition(_TABLE_END)
            yield line, table + end, _properties(supplier, data) if data else {}

    def _cut(self) -> Iterator[tuple[int, list[str]]]:
        record: list[str] = []
        size = 0
        for number, line in enumerate(itertools.chain(self._source, ["$$$$"]), 1):
            if line.strip() != "$$$$":
                record.append(line.rstrip() + "\n")
                if (size := size + len(line)) > RECORD_LIMIT:
                    problem = f"the record is longer than the limit of {RECORD_LIMIT:,} characters"
                    raise self._source.error(number + 1 - len(record), problem)
                continue
            if any(map(str.strip, record)):
                yield number - len(record), record
            record, size = [], 0
