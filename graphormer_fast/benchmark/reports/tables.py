"""Results as text."""

from typing import Any

from ..case import OURS, OURS_REPLAYED

Result = dict[str, Any]

_COLUMNS = (
    "ms/batch",
    "spread",
    "first pass",
    "graphs/s",
    "GFLOP/s",
    "of matmul",
    "peak MiB",
    "error",
    "time/ours",
)
_CONDITIONS = {"cold": "cold caches", "with_collation": "with collation", "pair_bias": "pair bias"}


def figure(value: float | None, style: str = "") -> str:
    if value is None:
        return "-"
    return format(value, style or (",.0f" if value >= 99.95 else ".3g"))


def row(name: str, width: int, cells: Any, note: str = "") -> str:
    return f"  {name:<{width}}{''.join(f'{cell:>11}' for cell in cells)}  {note}".rstrip()


def title(case: Result) -> str:
    heads = f", {case['heads']} heads" if case["stage"] == "model" and "heads" in case else ""
    return f"{case['stage']}, {case['work']}: {case['shape']}{heads}"


def conditions(case: Result, dtype: str) -> list[str]:
    """What a figure depends on, beside the shape and the graphs."""
    found = [] if case["stage"] == "preprocess" else [dtype, f"dropout {case['dropout']:g}"]
    return found + [text for key, text in _CONDITIONS.items() if case.get(key)]


def graphs_of(case: Result) -> str:
    size = case["batch_size"]
    source = f"random, of {case['nodes']} nodes" if case["nodes"] else f"from {case['workload']}"
    return f"{size} graph{'s' * (size > 1)} a batch, {source}"


def ours_beside(result: Result) -> str:
    """The name of our row that runs as this one does: eagerly, or replayed."""
    return OURS_REPLAYED if result["replayed"] else OURS


def timed_rows(case: Result) -> dict[str, Result]:
    return {result["name"]: result for result in case["contenders"] if "median_ms" in result}


def fastest_peer(timed: dict[str, Result], ours: str) -> str | None:
    peers = [name for name, one in timed.items() if one["peer"] and ours_beside(one) == ours]
    return min(peers, key=lambda name: timed[name]["median_ms"], default=None)


def _verdicts(timed: dict[str, Result]) -> list[str]:
    comparisons = [
        ("accelerated", "transformers", ""),
        (OURS, "transformers", ""),
        (OURS, fastest_peer(timed, OURS), "the fastest peer, "),
        (OURS_REPLAYED, fastest_peer(timed, OURS_REPLAYED), "the fastest replayed peer, "),
    ]
    lines = {}
    for ours, peer, role in comparisons:
        if ours in timed and peer in timed:
            ratio = timed[peer]["median_ms"] / timed[ours]["median_ms"]
            lines[ours, peer] = f"  {ours} is {ratio:.2f} times as fast as {role}{peer}"
    return list(lines.values())


def table(case: Result, dtype: str) -> str:
    facts = (
        f"padding multiplies the pairs by {case['padding_factor']:.1f}; torch's matmul runs at "
        f"{case['matmul_gflops']:,.0f} GFLOP/s; time/ours above 1 is slower than ours"
    )
    timed = timed_rows(case)
    width = max(len(result["name"]) for result in case["contenders"])
    heading = "; ".join([title(case), graphs_of(case), *conditions(case, dtype)])
    lines = [heading, f"  ({facts})", row("", width, _COLUMNS)]
    for result in case["contenders"]:
        if "unavailable" in result:
            lines.append(row(result["name"], width, [], result["unavailable"]))
            continue
        peak, ours = result["peak_bytes"], timed.get(ours_beside(result), {}).get("median_ms")
        cells = (
            figure(result["median_ms"]),
            figure(result["spread"], ".0%"),
            figure(result["first_ms"]),
            figure(result["graphs_per_s"]),
            figure(result["gflops"]),
            figure(result["share_of_matmul"], ".0%"),
            figure(peak and peak / 2**20, ",.1f"),
            figure(result["error"], ".0e" if result["error"] else "g"),
            figure(ours and result["median_ms"] / ours),
        )
        lines.append(row(result["name"], width, cells, result["note"]))
    return "\n".join(lines + _verdicts(timed))
