"""A group of consecutive layers with the same shapes and options, as one operator.

Autograd then visits one node per group. On a GPU, the group's weights are also cast together, and
the table's gradient is reduced once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.layer.tensors import LayerOptions, LayerWeights, Saved
from ...layout import PairLayout
from ..attention.op import draw_seed
from ..description import Layer, LinearWeights, Norm, SelfAttention
from ..op import Op
from . import steps

# A group's gradients all appear at once. Small groups let DDP start its all-reduce early.
_DISTRIBUTED_GROUP_SIZE = 4


class LayerGroup(NamedTuple):
    x: Tensor
    """[tokens, width], in the dtype of the residual stream."""
    table: Tensor
    layout: PairLayout
    rows: Tensor | None
    seeds: Tensor | None
    """[layers, 4], each row as in `steps.draw_seeds`."""
    settings: LayerOptions
    present: str
    """Which weights each layer has: see `LayerWeights.flags`."""
    parameters: list[Tensor]
    """The weights that are present, layer after layer."""

    def by_layer(self, values: Sequence[Any]) -> list[LayerWeights]:
        """Splits `parameters`, or any list in the same order, into one `LayerWeights` per layer."""
        unread = iter(values)
        return [
            LayerWeights(*[next(unread) if flag == "1" else None for flag in self.present])
            for _ in range(len(values) // self.present.count("1"))
        ]


def _split(layer: Any, dtype: torch.dtype) -> tuple[LayerWeights, LayerOptions]:
    """Splits a `Layer` without opaque modules into its tensors and its options."""
    q, k, v, out_proj, attention_dropout, heads, scale = layer.attention
    fc1, fc2, attn_norm, ffn_norm = layer.fc1, layer.fc2, layer.attn_norm, layer.ffn_norm
    parameters = LayerWeights(
        q.weight, k.weight, v.weight, q.bias, k.bias, v.bias,
        out_proj.weight, fc1.weight, fc2.weight, out_proj.bias, fc1.bias, fc2.bias,
        attn_norm.weight, attn_norm.bias, ffn_norm.weight, ffn_norm.bias,
    )  # fmt: skip
    return parameters, LayerOptions(
        dtype,
        heads,
        float(scale),
        layer.pre_norm,
        layer.activation,
        attn_norm.eps,
        ffn_norm.eps,
        attention_dropout,
        layer.dropout,
        layer.activation_dropout,
    )


def _join(p: LayerWeights, settings: LayerOptions) -> Layer:
    """The inverse of `_split`."""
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


def group_layers(
    layers: list[Layer], matmul_dtype: Callable[[Layer], torch.dtype], alone: bool
) -> list[tuple[LayerOptions, list[LayerWeights]]]:
    """Groups consecutive layers that are alike, or with `alone` gives each a group of its own."""
    groups: list[tuple[LayerOptions, list[LayerWeights]]] = []
    common, longest = None, 1 if alone else _max_group_size(len(layers))
    for layer in layers:
        parameters, settings = _split(layer, matmul_dtype(layer))
        own = (
            settings,
            parameters.flags(),
            parameters.fc1_weight.shape,
            parameters.q_proj_weight.dtype,
        )
        if own != common or len(groups[-1][1]) == longest:
            groups.append((settings, []))
        common = own
        groups[-1][1].append(parameters)
    return groups


def run_groups(
    op: Op[LayerGroup],
    route: str,
    groups: list[tuple[LayerOptions, list[LayerWeights]]],
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    rows: Tensor | None,
) -> Tensor:
    """Runs the groups one after another. `rows` applies to the last."""
    for index, (settings, members) in enumerate(groups, 1):
        drops = settings.attention_dropout or settings.dropout or settings.activation_dropout
        seeds = draw_seed(x.device, len(members), 4) if drops else None
        parameters = [p for member in members for p in member if p is not None]
        own_rows, present = rows if index == len(groups) else None, members[0].flags()
        x = op(LayerGroup(x, table, layout, own_rows, seeds, settings, present, parameters), route)
    return x
