"""A group of consecutive layers with the same shapes and options, as one operator.

Autograd then visits one node per group. On a GPU, the group's weights are also cast together, and
the table's gradient is reduced once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.layer.tensors import LayerOptions, LayerWeights, Saved
from ...layout import PairLayout
from ..description import Layer, LinearWeights, Norm, SelfAttention
from ..op import Op
from . import steps
from .grouping import AlikeLayers

# A group's gradients all appear at once. Small groups let DDP start its all-reduce early.
_DISTRIBUTED_GROUP_SIZE = 4


class LayerGroup(NamedTuple):
    x: Tensor
    """[tokens, width], in the dtype of the residual stream."""
    table: Tensor
    layout: PairLayout
    rows: Tensor | None
    seeds: Tensor | None
    """[layers, 4], each row as in `steps.encoder_layer`."""
    settings: LayerOptions
    present: str
    """Which weights each layer has: see `LayerWeights.flags`."""
    parameters: list[Tensor]
    """The weights that are present, layer after layer."""

    def by_layer(self, values: Sequence[Any]) -> list[LayerWeights]:
        """Splits `parameters`, or any list in the same order, into one `LayerWeights` per layer."""
        if "0" not in self.present:
            starts = range(0, len(values), size := len(self.present))
            return [LayerWeights._make(values[start : start + size]) for start in starts]
        unread = iter(values)
        return [
            LayerWeights(*[next(unread) if flag == "1" else None for flag in self.present])
            for _ in range(len(values) // self.present.count("1"))
        ]


def _join(p: LayerWeights, settings: LayerOptions) -> Layer:
    """The layer that has these weights and options."""
    q = LinearWeights(p.q_proj_weight, p.q_proj_bias)
    k = LinearWeights(p.k_proj_weight, p.k_proj_bias)
    v = LinearWeights(p.v_proj_weight, p.v_proj_bias)
    out = LinearWeights(p.out_proj_weight, p.out_proj_bias)
    return Layer(
        SelfAttention(q, k, v, out, settings.attention_dropout, settings.heads, settings.scale),
        Norm(p.attn_norm_weight, p.attn_norm_bias, settings.attention_epsilon),
        LinearWeights(p.fc1_weight, p.fc1_bias),
        settings.activation,
        settings.activation_dropout,
        LinearWeights(p.fc2_weight, p.fc2_bias),
        Norm(p.ffn_norm_weight, p.ffn_norm_bias, settings.ffn_epsilon),
        settings.dropout,
        settings.pre_norm,
    )


def reference(i: LayerGroup) -> Tensor:
    x, dtype = i.x, i.settings.dtype
    layers = i.by_layer([parameter.to(x.dtype) for parameter in i.parameters])
    mixed = dtype is not x.dtype and dtype.itemsize == 2
    with torch.autocast(x.device.type, dtype if mixed else None, mixed, cache_enabled=False):
        for depth, parameters in enumerate(layers):
            rows = i.rows if depth == len(layers) - 1 else None
            seeds = None if i.seeds is None else i.seeds[depth]
            layer = _join(parameters, i.settings)
            x = steps.encoder_layer(layer, x, i.table, i.layout, "reference", rows, seeds)
    return x


def _shapes(i: LayerGroup, save: bool) -> list[Tensor]:
    rows = (i.x if i.rows is None else i.rows).shape[0]
    saved = Saved.empty(i.x, i.by_layer(i.parameters), i.settings, rows).tensors() if save else []
    return [i.x.new_empty((rows, i.x.shape[1])), *saved]


LAYERS = Op("layers", LayerGroup, reference=reference, shapes=_shapes)


def _max_group_size(layers: int) -> int:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _DISTRIBUTED_GROUP_SIZE if distributed and torch.is_grad_enabled() else layers


def run_fused(
    op: Op[LayerGroup],
    route: str,
    group: AlikeLayers,
    dtype: torch.dtype,
    alone: bool,
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    rows: Tensor | None,
    seeds: Tensor | None,
) -> Tensor:
    """Runs the layers with matmuls in `dtype`. With `alone`, each is a group of its own."""
    form: Any = group.form
    count, (_, *others) = len(group.layers), form.options
    size, each = 1 if alone else _max_group_size(count), len(group.parameters) // count
    options = LayerOptions(dtype, *others)
    for begin in range(0, count, size):
        end = begin + size
        own_rows = rows if end >= count else None
        own_seeds = seeds if seeds is None or size >= count else seeds[begin:end]
        weights = group.parameters[begin * each : end * each]
        inputs = LayerGroup(x, table, layout, own_rows, own_seeds, options, form.present, weights)
        x = op(inputs, route)
    return x
