"""Whole layers. Neighbours that are alike form one operator, so that autograd has one node to
visit, and on a GPU their weights are cast together and the table's gradient is reduced once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.run import Kept, Parameters, Settings
from ...layout import PairLayout
from ..attention.op import draw_seed
from ..chooser import autocast_dtype
from ..description import Layer, LinearWeights, Norm, SelfAttention
from ..op import Op
from . import steps

# A run's gradients appear together. Short runs let other processes' all-reduce start early.
_DISTRIBUTED_RUN = 4


class Run(NamedTuple):
    x: Tensor
    """[tokens, width], in the dtype of the residual."""
    table: Tensor
    layout: PairLayout
    rows: Tensor | None
    seeds: Tensor | None
    """[layers, 4], as `steps.draw_seeds`."""
    settings: Settings
    present: str
    """The layers' `Parameters.flags`."""
    parameters: list[Tensor]
    """Those that are present, layer after layer."""

    def by_layer(self, values: Sequence[Any]) -> list[Parameters]:
        """Arranges `parameters`, or anything in their order."""
        unread = iter(values)
        return [
            Parameters(*[next(unread) if flag == "1" else None for flag in self.present])
            for _ in range(len(values) // self.present.count("1"))
        ]


def _split(layer: Any, dtype: torch.dtype) -> tuple[Parameters, Settings]:
    q, k, v, out, attention_dropout, heads, scale = layer.attention
    expand, contract = layer.fc1, layer.fc2
    first, second = layer.attn_norm, layer.ffn_norm
    parameters = Parameters(
        q.weight,
        k.weight,
        v.weight,
        q.bias,
        k.bias,
        v.bias,
        out.weight,
        expand.weight,
        contract.weight,
        out.bias,
        expand.bias,
        contract.bias,
        first.weight,
        first.bias,
        second.weight,
        second.bias,
    )
    return parameters, Settings(
        dtype,
        heads,
        float(scale),
        layer.pre_norm,
        layer.activation,
        first.eps,
        second.eps,
        attention_dropout,
        layer.dropout,
        layer.activation_dropout,
    )


def _join(p: Parameters, settings: Settings) -> Layer:
    """The inverse of `_split`."""
    projections = map(
        LinearWeights, (p.q, p.k, p.v, p.out), (p.q_bias, p.k_bias, p.v_bias, p.out_bias)
    )
    q, k, v, out = projections
    return Layer(
        SelfAttention(q, k, v, out, settings.attention_dropout, settings.heads, settings.scale),
        Norm(p.attention_gain, p.attention_shift, settings.attention_epsilon),
        LinearWeights(p.expand, p.expand_bias),
        settings.activation,
        settings.activation_dropout,
        LinearWeights(p.contract, p.contract_bias),
        Norm(p.ffn_gain, p.ffn_shift, settings.ffn_epsilon),
        settings.dropout,
        settings.pre_norm,
    )


def plain(i: Run) -> Tensor:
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


def _shapes(i: Run, keep: bool) -> list[Tensor]:
    rows = (i.x if i.rows is None else i.rows).shape[0]
    kept = Kept.empty(i.x, i.by_layer(i.parameters), i.settings, rows).tensors() if keep else []
    return [i.x.new_empty((rows, i.x.shape[1])), *kept]


RUN = Op("layers", Run, plain=plain, shapes=_shapes, kernels={"triton": "ops.layer.triton:KERNEL"})


def _longest_run(layers: int) -> int:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _DISTRIBUTED_RUN if distributed and torch.is_grad_enabled() else layers


def runs_of(
    layers: list[Layer], products: Callable[[Layer], torch.dtype], alone: bool
) -> list[tuple[Settings, list[Parameters]]]:
    """What each run's layers have in common, and their parameters."""
    runs: list[tuple[Settings, list[Parameters]]] = []
    common, longest = None, 1 if alone else _longest_run(len(layers))
    for layer in layers:
        parameters, settings = _split(layer, products(layer))
        own = (settings, parameters.flags(), parameters.expand.shape, parameters.q.dtype)
        if own != common or len(runs[-1][1]) == longest:
            runs.append((settings, []))
        common = own
        runs[-1][1].append(parameters)
    return runs


def apply(
    op: Op[Run],
    route: str,
    runs: list[tuple[Settings, list[Parameters]]],
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    rows: Tensor | None,
) -> Tensor:
    """The last run's result."""
    for index, (settings, members) in enumerate(runs, 1):
        drops = settings.attention_dropout or settings.dropout or settings.activation_dropout
        seeds = draw_seed(x.device, len(members), 4) if drops else None
        parameters = [p for member in members for p in member if p is not None]
        own_rows, present = rows if index == len(runs) else None, members[0].flags()
        x = op(Run(x, table, layout, own_rows, seeds, settings, present, parameters), route)
    return x


def run(
    layers: list[Layer],
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None,
) -> Tensor:
    """As `stack.run_layers`, in Triton. Under autocast, the residual is fp32."""
    half = autocast_dtype(x.device.type)
    x, dtype = (x, x.dtype) if half is None else (x.float(), half)
    runs = runs_of(layers, lambda _: dtype, False)
    return apply(RUN, "triton", runs, x, table, layout, rows)
