"""The results as text, JSON and a plot. docs/command-line.md describes the JSON."""

import json
import math
from pathlib import Path
from typing import Any

from ..atomic import replacing
from .case import OURS

FORMAT_VERSION = 1

_COLUMNS = ("ms/batch", "spread", "graphs/s", "GFLOP/s", "of matmul", "peak MiB", "error", "x ours")


def _figure(value: float | None, style: str = "") -> str:
    if value is None:
        return "-"
    return format(value, style or (",.0f" if value >= 100 else ".3g"))


def table(case: dict[str, Any]) -> str:
    title = (
        f"{case['stage']}, {case['work']}: {case['shape']}, {case['graphs'] // case['batches']} "
        f"graphs a batch from {case['workload']}"
    )
    facts = (
        f"padding multiplies the pairs by {case['padding_factor']:.1f}; torch's matmul runs at "
        f"{case['matmul_gflops']:,.0f} GFLOP/s"
    )
    ours = next(result for result in case["contenders"] if result["name"] == OURS).get("median_ms")
    lines = [title, f"  ({facts})", " " * 20 + "".join(f"{name:>10}" for name in _COLUMNS)]
    for result in case["contenders"]:
        if "unavailable" in result:
            lines.append(f"  {result['name']:<20}{result['unavailable']}")
            continue
        peak = result["peak_bytes"]
        cells = (
            _figure(result["median_ms"]),
            _figure(result["spread"], ".0%"),
            _figure(result["graphs_per_s"]),
            _figure(result["gflops"]),
            _figure(result["share_of_matmul"], ".0%"),
            _figure(peak and peak / 2**20, ",.1f"),
            _figure(result["error"], ".0e" if result["error"] else "g"),
            _figure(ours and result["median_ms"] / ours),
        )
        row = "".join(f"{cell:>10}" for cell in cells)
        lines.append(f"  {result['name']:<18}{row}  {result['note']}".rstrip())
    return "\n".join(lines)


def write_json(path: Path, machine: dict[str, Any], dtype: str, cases: list[Any]) -> None:
    report = {"format": FORMAT_VERSION, "machine": machine, "dtype": dtype, "cases": cases}
    with replacing(path) as file:
        file.write_text(json.dumps(report, indent=1) + "\n")


def _draw_sweep(axes: Any, cases: list[dict[str, Any]]) -> None:
    metric, label = ("gflops", "useful GFLOP/s")
    if cases[0]["stage"] == "preprocess":
        metric, label = ("graphs_per_s", "graphs/s")
        axes.set_yscale("log")
    for index, first in enumerate(cases[0]["contenders"]):
        values = [case["contenders"][index].get(metric, math.nan) for case in cases]
        if not all(map(math.isnan, values)):
            nodes = [case["nodes"] for case in cases]
            axes.plot(nodes, values, marker=".", color=f"C{index}", label=first["name"])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="nodes per graph", ylabel=label)
    axes.legend()


def _draw_bars(axes: Any, case: dict[str, Any]) -> None:
    timed = [result for result in reversed(case["contenders"]) if "median_ms" in result]
    rates = [result["graphs_per_s"] for result in timed]
    bars = axes.barh([result["name"] for result in timed], rates)
    axes.bar_label(bars, list(map(_figure, rates)), padding=2)
    axes.set(xlabel="graphs/s", xlim=(0, 1.2 * max(rates, default=1)))


def write_plot(path: Path, hardware: str, cases: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    panels: dict[str, list[dict[str, Any]]] = {}
    for case in cases:
        panels.setdefault(f"{case['stage']}, {case['work']}: {case['shape']}", []).append(case)
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5.5 * columns, 3.8 * rows), layout="constrained")
    figure.suptitle(hardware)
    for place, (title, group) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=title)
        if len(group) > 1:
            _draw_sweep(axes, group)
        else:
            _draw_bars(axes, group[0])
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:] or "png")
