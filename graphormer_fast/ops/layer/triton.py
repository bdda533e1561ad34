"""Fused layers in Triton, and the conditions under which they run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.layer.tensors import LayerOptions, LayerWeights, Saved
from ...kernels.options import MAX_NORM_WIDTH
from ...layout import PairLayout
from ...limits import MAX_HEAD_DIM
from .. import first_use
from ..chooser import KERNEL_DTYPES, autocast_dtype
from ..trials import TOKENS, RandomInputs
from .definition import LAYERS, LayerGroup, run_fused
from .grouping import AlikeLayers, Form

# Fields of `LayerWeights`.
_QKV_BIASES, _OTHER_BIASES = slice(3, 6), slice(9, 12)


def _arguments(i: LayerGroup) -> tuple[Tensor, list[LayerWeights], Any, Any, Any, LayerOptions]:
    from ...kernels.attention.launch import prepare

    pairs = prepare(i.layout, i.table)
    return i.x.contiguous(), i.by_layer(i.parameters), pairs, i.rows, i.seeds, i.settings


def _forward(i: LayerGroup, save: bool) -> list[Tensor]:
    from ...kernels.layer import launch

    with torch.cuda.device_of(i.x):
        out, saved = launch.forward(*_arguments(i), save)
    return [out, *saved.tensors()] if save else [out]


def _backward(
    i: LayerGroup, outputs: Sequence[Any], grad_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    from ...kernels.attention.launch import BiasGradient
    from ...kernels.layer import launch

    x, members, pairs, rows, seeds, settings = _arguments(i)
    names = [f"parameters.{index}" for index in range(len(i.parameters))]
    wanted = i.by_layer([name in needs for name in names])
    saved = Saved.of(outputs[1:], x, members[0], i.settings)
    # A backward pass may be called under an autocast that the forward pass did not have.
    with torch.cuda.device_of(x), torch.autocast(x.device.type, enabled=False):
        grad_bias = None
        if "table" in needs:
            grad_bias = BiasGradient(pairs, i.settings.dtype, len(members))
        grad_x, gradients = launch.backward(
            x,
            members,
            pairs,
            rows,
            seeds,
            settings,
            saved,
            grad_out.contiguous(),
            wanted,
            grad_bias,
        )
        found = {"x": grad_x}
        if grad_bias is not None:
            found["table"] = grad_bias.result().to(i.table.dtype)
    present = [flag == "1" for flag in i.present]
    listed = [d for layer in gradients for d, exists in zip(layer, present, strict=True) if exists]
    return found | dict(zip(names, listed, strict=True))


LAYERS.register("triton", _forward, _backward)


def run(
    group: AlikeLayers,
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None,
    seeds: Tensor | None,
) -> Tensor:
    """Runs a group of `stack.run_layers` in Triton. Under autocast, the residual stream is fp32."""
    half = autocast_dtype(x.device.type)
    x, dtype = (x, x.dtype) if half is None else (x.float(), half)
    return run_fused(LAYERS, "triton", group, dtype, False, x, table, layout, rows, seeds)


def obstacle(backend: str, form: Form, operands: list[Tensor], layout: PairLayout | None) -> str:
    """Says why the kernels cannot take such layers, or returns "". `operands` are the states, the
    table and the weights."""
    options, present, width, hidden, device = form
    (x, table), dtype, heads = operands[:2], options.dtype, options.heads
    half = autocast_dtype(device.type)
    if width > MAX_NORM_WIDTH:
        return f"Triton's LayerNorm takes widths up to {MAX_NORM_WIDTH}"
    if dtype is not x.dtype and not (half and dtype in KERNEL_DTYPES):
        return "the weights and the states differ in dtype"
    if present[_QKV_BIASES] not in ("000", "111"):
        return "some of q, k and v have a bias, and some have none"
    if width % heads or width // heads > MAX_HEAD_DIM:
        return f"Triton's layer cannot split {width} values into {heads} heads"
    if table.device != device or table.dtype not in KERNEL_DTYPES:
        return "Triton's layer cannot take the table's device or dtype"
    rates = (options.attention_dropout, options.dropout, options.activation_dropout)
    return first_use.obstacle(
        backend,
        trial,
        device,
        *first_use.variant_of(operands),
        dtype,
        half,
        hidden,
        heads,
        options.pre_norm,
        options.activation,
        "".join(["1" if p else "0" for p in rates]),
        present[_QKV_BIASES][0] + present[_OTHER_BIASES],
        *first_use.pairs_variant(table, layout),
    )


def _thrice(i: LayerGroup, route: str) -> Tensor:
    """Runs one layer twice as a group and then alone, which covers every variant of the kernels."""
    both = i._replace(parameters=2 * i.parameters, rows=None)
    last = None if i.seeds is None else i.seeds[1:]
    return LAYERS(i._replace(x=LAYERS(both, route), seeds=last), route)


def trial(
    source: RandomInputs,
    dtype: torch.dtype,
    width: int,
    grad: bool,
    weights: torch.dtype,
    autocast: torch.dtype | None,
    hidden: int,
    heads: int,
    pre_norm: bool,
    activation: str,
    drops: str,
    biases: str,
    *pairs: Any,
) -> tuple[Any, LayerGroup]:
    """`drops` has a "1" for each dropout rate of `LayerOptions` that is in use, and `biases` for
    each of qkv_proj, out_proj, fc1 and fc2 that has a bias."""

    def matrix(outputs: int, inputs: int) -> Tensor:
        return source.floats(outputs, inputs, dtype=weights, grad=grad, std=0.5 * inputs**-0.5)

    def vector(size: int = width, flag: str = "1") -> Tensor | None:
        return source.floats(size, dtype=weights, grad=grad) if flag == "1" else None

    layer = LayerWeights._make(
        [
            *[matrix(width, width) for _ in "qkv"],
            *[vector(width, biases[0]) for _ in "qkv"],
            matrix(width, width),
            matrix(hidden, width),
            matrix(width, hidden),
            *map(vector, (width, hidden, width), biases[1:]),
            *[vector() for _ in range(4)],
        ]
    )
    if activation == "relu" and layer.fc1_bias is not None:
        # Stay far from ReLU's kink, where one rounding would change a gradient.
        layer.fc1_bias.detach().sign_().mul_(6)
    rates = [0.25 * int(flag) for flag in drops]
    scale = (width // heads) ** -0.5
    settings = LayerOptions(
        autocast or dtype, heads, scale, pre_norm, activation, 1e-5, 1e-5, *rates
    )
    x = source.floats(TOKENS, width, dtype=torch.float32 if autocast else dtype, grad=grad)
    rows, seeds = torch.arange(0, TOKENS, 2, device=x.device), source.seeds(any(rates), 2, 4)
    present = [parameter for parameter in layer if parameter is not None]
    return _thrice, LayerGroup(
        x, *source.pairs(heads, *pairs), rows, seeds, settings, layer.flags(), present
    )
