"""Runs described layers, each on the route that the chooser gives it."""

from collections.abc import Sequence

from torch import Tensor

from ...layout import PairLayout
from ..description import Layer
from . import cpu, fused, steps
from .route import choose_layer

_RUNNERS = {"cpu": cpu.run, "triton": fused.run, "steps": steps.run}


def run_layers(
    layers: Sequence[Layer],
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None = None,
) -> Tensor:
    """The last layer's output.

    x is [tokens, width]. With `rows`, the last output holds those tokens alone. Neighbours on
    one route go to it together, so that it can prepare their weights and the table once.
    """
    begin = 0
    while begin < len(layers):
        route, end = choose_layer(backend, layers[begin], x, table, layout).name, begin + 1
        # A called part may return another dtype or kind of tensor, so steps go one at a time.
        while (
            route != "steps"
            and end < len(layers)
            and choose_layer(backend, layers[end], x, table, layout).name == route
        ):
            end += 1
        own_rows = rows if end == len(layers) else None
        x = _RUNNERS[route](list(layers[begin:end]), x, table, layout, backend, own_rows)
        begin = end
    return x
