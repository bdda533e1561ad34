"""Runs a stack of described layers, each group of them on the route that it can take."""

from collections.abc import Sequence

from torch import Tensor

from ...layout import PairLayout
from ..attention.op import draw_seed
from ..description import Layer
from . import cpu, steps, triton
from .grouping import group_layers
from .route import choose_group

_RUNNERS = {"cpu": cpu.run, "triton": triton.run, "steps": steps.run}


def _drops(layer: Layer) -> bool:
    rates = (getattr(layer.attention, "dropout", 0), layer.dropout, layer.activation_dropout)
    return any([isinstance(p, float) and p > 0 for p in rates])  # noqa: C419 (for torch 2.6)


def run_layers(
    layers: Sequence[Layer],
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None = None,
) -> Tensor:
    """Maps x [tokens, width] to the last layer's output, or to only those `rows` of it.

    All dropout seeds are drawn here, at once. CUDA's generator gives other numbers in one large
    draw than in several small ones, and the masks must not depend on the routes.
    """
    seeds, begin = None, 0
    for group in group_layers(layers):
        end, own_seeds = begin + len(group.layers), None
        if _drops(group.layers[0]):
            seeds = draw_seed(x.device, len(layers), 4) if seeds is None else seeds
            own_seeds = seeds if len(group.layers) == len(layers) else seeds[begin:end]
        run = _RUNNERS[choose_group(backend, group, x, table, layout).name]
        x = run(group, x, table, layout, backend, rows if end == len(layers) else None, own_seeds)
        begin = end
    return x
