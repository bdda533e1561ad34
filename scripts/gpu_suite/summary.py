"""A report's steps as one table."""

from collections.abc import Iterator

from graphormer_fast.benchmark.case import OURS, OURS_REPLAYED
from graphormer_fast.benchmark.reports.tables import Result, fastest_peer, figure, timed_rows

from .processes import Record

_COLUMNS = ["", "status", "eager, ms", "fastest peer", "replayed, ms", "fastest peer", "remarks"]


def _cells(case: Result) -> list[str]:
    timed, cells = timed_rows(case), []

    def gain(name: str, over: str) -> str:
        return f"{timed[over]['median_ms'] / timed[name]['median_ms']:.2f}x {over}"

    for mode in (OURS, OURS_REPLAYED):
        ours = "accelerated-host" if mode == OURS and "accelerated-host" in timed else mode
        peer = fastest_peer(timed, mode) if ours in timed else None
        cells += [figure(timed.get(ours, {}).get("median_ms")), gain(ours, peer) if peer else "-"]
    pairs = [(OURS, "transformers"), ("accelerated", "transformers")]
    if swept := [name for name, row in timed.items() if row["note"] == "sweep"]:
        pairs.append((min(swept, key=lambda name: timed[name]["median_ms"]), OURS_REPLAYED))
    remarks = [f"{name}: {gain(name, over)}" for name, over in pairs if {name, over} <= set(timed)]
    if untimed := [row["name"] for row in case["contenders"] if row["name"] not in timed]:
        remarks.append(f"not timed: {', '.join(untimed)}")
    return [*cells, "; ".join(remarks)]


def _rows(step: Record) -> Iterator[list[str]]:
    cases = [] if step["quiet"] else step["results"]
    for case in cases:
        yield [f"{step['name']}, {case['work']}", "timed", *_cells(case)]
    if step["status"] != "passed" or not (cases or step["quiet"]):
        last_line = step["output"].strip().rpartition("\n")[2].strip("= ")
        yield [step["name"], step["status"], "", "", "", "", last_line[:100]]


def summary(steps: list[Record]) -> str:
    rows = [_COLUMNS, *(row for step in steps for row in _rows(step))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(["A ratio is the other's time over ours, so above 1 we are faster.", *lines])
