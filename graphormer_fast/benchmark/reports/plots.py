"""The results as a picture: a panel per stage, pass and shape."""

import math
from pathlib import Path
from typing import Any

from ...atomic import replacing
from ..case import OURS
from .tables import Result, conditions, figure, graphs_of, timed_rows, title


def _whiskers(results: list[Result], rates: list[float]) -> list[list[float]]:
    """The distances from each rate to its lower and to its upper quartile."""
    pairs = list(zip(results, rates, strict=True))
    return [
        [rate * abs(one["median_ms"] / one["quartiles_ms"][end] - 1) for one, rate in pairs]
        for end in (1, 0)
    ]


def _draw_sweep(axes: Any, cases: list[Result]) -> None:
    cases = sorted(cases, key=lambda case: case["nodes"])
    in_flops = cases[0]["stage"] != "preprocess"
    for index, first in enumerate(cases[0]["contenders"]):
        timed = [
            (c, c["contenders"][index]) for c in cases if "median_ms" in c["contenders"][index]
        ]
        if not timed:
            continue
        rates = [
            one["gflops"] if in_flops else c["pairs"] / one["median_ms"] / 1e3 for c, one in timed
        ]
        whiskers = _whiskers([one for _, one in timed], rates)
        nodes = [case["nodes"] for case, _ in timed]
        axes.errorbar(
            nodes, rates, whiskers, marker=".", capsize=2, color=f"C{index}", label=first["name"]
        )
    axes.set_xscale("log", base=2)
    ticks = [f"{case['nodes']}\n({case['batch_size']})" for case in cases]
    axes.set_xticks([case["nodes"] for case in cases], ticks)
    axes.minorticks_off()
    unit = "useful GFLOP/s" if in_flops else "million pairs/s"
    axes.set(xlabel="nodes per graph (graphs a batch)", ylabel=f"{unit} (higher is faster)")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    if axes.containers:
        axes.legend(fontsize="small")


def _draw_bars(axes: Any, case: Result) -> None:
    timed = list(reversed(timed_rows(case).values()))
    rates = [result["graphs_per_s"] for result in timed]
    colors = ["C0" if one["name"] == OURS else "C7" if one["peer"] else "C9" for one in timed]
    names = [result["name"] for result in timed]
    bars = axes.barh(names, rates, xerr=_whiskers(timed, rates), capsize=3, color=colors)
    axes.bar_label(bars, list(map(figure, rates)), padding=3)
    axes.set(xlabel="graphs/s (longer is faster)", xlim=(0, 1.15 * axes.get_xlim()[1]))


def write_plot(path: Path, machine: Result, dtype: str, cases: list[Result]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels: dict[str, list[Result]] = {}
    for case in cases:
        panels.setdefault(title(case), []).append(case)
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    # Between two dollar signs, a file's name would be read as a formula.
    with rc_context({"text.parse_math": False}), replacing(path) as file:
        picture = Figure(figsize=(6 * columns, 4 * rows), layout="constrained")
        picture.suptitle(
            f"{machine['hardware']}, {machine['threads']} threads\n"
            "medians, with whiskers to the quartiles"
        )
        for place, (name, group) in enumerate(panels.items(), 1):
            axes = picture.add_subplot(rows, columns, place)
            graphs = "random graphs of equal size" if len(group) > 1 else graphs_of(group[0])
            lines = [name, graphs, ", ".join(conditions(group[0], dtype))]
            axes.set_title("\n".join(filter(None, lines)), fontsize="medium")
            if len(group) > 1:
                _draw_sweep(axes, group)
            else:
                _draw_bars(axes, group[0])
        picture.savefig(file, format=path.suffix[1:] or "png")
