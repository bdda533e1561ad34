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
from ..description import Layer
from ..trials import TOKENS, RandomInputs
from .definition import LAYERS, LayerGroup, group_layers, run_groups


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
    layers: list[Layer],
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None,
) -> Tensor:
    """Implements `stack.run_layers` in Triton. Under autocast, the residual stream is fp32."""
    half = autocast_dtype(x.device.type)
    x, dtype = (x, x.dtype) if half is None else (x.float(), half)
    groups = group_layers(layers, lambda _: dtype, False)
    return run_groups(LAYERS, "triton", groups, x, table, layout, rows)


def obstacle(backend: str, layer: Any, x: Tensor, table: Tensor, layout: PairLayout | None) -> str:
    """Says why the kernels cannot take this layer. They do not check shapes, so anything that torch
    would broadcast or refuse must go step by step."""
    q, k, v, out, _, heads, _ = layer.attention
    hidden, width = layer.fc1.weight.shape[0], x.shape[-1]
    dtype, device = q.weight.dtype, x.device
    if width > MAX_NORM_WIDTH:
        return f"Triton's LayerNorm takes widths up to {MAX_NORM_WIDTH}"
    if dtype is not x.dtype and not (autocast_dtype(device.type) and dtype in KERNEL_DTYPES):
        return "the weights and the states differ in dtype"
    if not (q.bias is None) == (k.bias is None) == (v.bias is None):
        return "some of q, k and v have a bias, and some have none"
    first, second = layer.attn_norm, layer.ffn_norm
    vectors = (q.bias, k.bias, v.bias, out.bias, layer.fc2.bias, *first[:2], *second[:2])
    for vector, size in [(layer.fc1.bias, hidden), *[(vector, width) for vector in vectors]]:
        if vector is not None and not (
            vector.shape == (size,)
            and vector.dtype is dtype
            and vector.device == device
            and vector.is_contiguous()
        ):
            return "a bias or a norm differs in shape, dtype or device"
    fits = (
        x.dim() == 2
        and (layer.fc1.weight.shape, layer.fc2.weight.shape) == ((hidden, width), (width, hidden))
        and width % heads == 0
        and width // heads <= MAX_HEAD_DIM
        and table.device == device
        and table.dtype in KERNEL_DTYPES
    )
    if not fits:
        return "Triton's layer does not support these shapes or this table"
    rates = (layer.attention.dropout, layer.dropout, layer.activation_dropout)
    linears = (q, out, layer.fc1, layer.fc2)
    return first_use.obstacle(
        backend,
        trial,
        device,
        *first_use.variant_of([x, table, *[linear.weight for linear in linears]]),
        dtype,
        autocast_dtype(device.type),
        hidden,
        heads,
        layer.pre_norm,
        layer.activation,
        "".join(["1" if p else "0" for p in rates]),
        "".join(["0" if linear.bias is None else "1" for linear in linears]),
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
