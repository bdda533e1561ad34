"""An accelerated model's lines in `explain`."""

from collections.abc import Iterator
from typing import NamedTuple

from ..ops.chooser import Route

OWN_CODE = "the host's own code"
BIAS_TABLE = "bias once per distinct pair"
ATTENTION_ALONE = "attention alone"
AS_A_BIAS = "as a bias, "
"""Begins the reason for a skipped module that is no layer."""


class Status(NamedTuple):
    route: Route
    tier: int = 0
    """0 unless the module is a layer, or attention, that runs in our kernels."""
    obstacle: str = ""
    """Why it has no better tier."""


def is_within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def summary(parts: dict[str, Status]) -> Iterator[tuple[str, Route]]:
    """How many layers are replaced and the model's tier, and then each part's route."""
    layers = {name: status for name, status in parts.items() if status.tier}
    left = [
        name
        for name, (route, _, _) in parts.items()
        if route.name == OWN_CODE and not route.reason.startswith(AS_A_BIAS)
        if not any(is_within(inner, name) for inner in layers)
    ]
    line, reason = f"{len(layers)} of {len(layers) + len(left)} layers replaced", ""
    if alone := sum(status.route.name == ATTENTION_ALONE for status in layers.values()):
        line += f" ({alone} only in attention)"
    if layers:
        name, worst = max(layers.items(), key=lambda item: item[1].tier)
        line += f", tier {worst.tier}"
        reason = worst.obstacle and f"{name or 'it'} {worst.obstacle}"
    if layers or left:
        yield "", Route(line, reason)
    yield from ((name, status.route) for name, status in parts.items())
