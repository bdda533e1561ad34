"""Runs a stack of described layers, each on the route that `choose_layer` gives it."""

from collections.abc import Sequence

from torch import Tensor

from ...layout import PairLayout
from ..description import Layer
from . import cpu, steps, triton
from .route import choose_layer

_RUNNERS = {"cpu": cpu.run, "triton": triton.run, "steps": steps.run}


def run_layers(
    layers: Sequence[Layer],
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None = None,
) -> Tensor:
    """Maps x [tokens, width] to the last layer's output, or to only those `rows` of it.

    Consecutive layers with the same route are passed to it together, so that it prepares their
    weights and the table once.
    """
    begin = 0
    while begin < len(layers):
        route, end = choose_layer(backend, layers[begin], x, table, layout).name, begin + 1
        # An opaque module may return another dtype or tensor class, so such layers go one at a
        # time.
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
