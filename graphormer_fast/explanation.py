"""Tells a user which route each part of a model takes, and why not a faster one."""

import itertools
import re
from collections.abc import Iterator

from torch import nn

from ._native import C
from .ops.chooser import Route

_WORDS = {
    "cpu": "C++ kernel",
    "triton": "Triton kernels",
    "reference": "plain PyTorch",
    "steps": "step by step",
}


def _rows(module: nn.Module, name: str) -> Iterator[tuple[str, Route]]:
    """Each part's name and route, from the modules that define `graphormer_fast_routes()`."""
    if hasattr(type(module), "graphormer_fast_routes"):
        for part, route in module.graphormer_fast_routes():  # type: ignore[operator]
            yield ".".join(filter(None, (name, part))), route
    else:
        for child, inner in module.named_children():
            yield from _rows(inner, f"{name}.{child}" if name else child)


def _family(row: tuple[str, Route]) -> tuple[str, Route]:
    """Consecutive parts share a line if they have one route and their names differ only in
    digits."""
    return re.sub(r"\d+", "", row[0]), row[1]


def explain(model: nn.Module) -> str:
    """Lists the route that each part of a model would take if it were called now.

    That depends on the model's device and mode, and on the current autocast and gradient settings.
    It takes our modules, a frozen model or an accelerated host.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    rows = []
    for (_, route), group in itertools.groupby(_rows(model, ""), key=_family):
        first, *rest = (name or type(model).__name__ for name, _ in group)
        names = first
        if rest:
            stem = re.split(r"\d", first, maxsplit=1)[0]
            names = f"{first} to {rest[-1].removeprefix(stem)}"
        reason = f": {route.reason}" if route.reason else ""
        rows.append((names, _WORDS.get(route.name, route.name) + reason))
    if not rows:
        return f"{type(model).__name__} runs its own code alone; see gf.accelerate"
    width = max(len(names) for names, _ in rows)
    lines = [f"{names:<{width}}  {text}" for names, text in rows]
    return "\n".join([*lines, f"The C++ kernels use {C.active_isa()}."])
