"""Reports as JSON files."""

import json
from pathlib import Path

from ...atomic import replacing
from ..case import DROPOUT
from .tables import Result

FORMAT_VERSION = 1


def write_json(path: Path, machine: Result, dtype: str, cases: list[Result]) -> None:
    report = {"format": FORMAT_VERSION, "machine": machine, "dtype": dtype, "cases": cases}
    with replacing(path) as file:
        file.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> Result:
    """Reads a report, and fills in the keys that the earliest reports lack."""
    report = json.loads(path.read_text(encoding="utf-8"))
    if report["format"] != FORMAT_VERSION:
        raise ValueError(f"its format is {report['format']!r}, not {FORMAT_VERSION}")
    for case in report["cases"]:
        case.setdefault("batch_size", case["graphs"] // case["batches"])
        case.setdefault("dropout", DROPOUT * (case["work"] in ("training", "forward+backward")))
    return dict(report)
