"""Chooses between a kernel for the whole layer and running it step by step."""

import operator
from typing import Any

import torch
from torch import Tensor

from ..._native import C
from ...kernels.run import ACTIVATIONS, WIDEST
from ...layout import PairLayout
from ...limits import MAX_HEAD_DIM
from .. import chooser
from ..chooser import (
    KERNEL_DTYPES,
    Route,
    autocast_dtype,
    checked,
    ids_variant,
    linear_is_faster,
)
from ..description import Layer, called_parts

_CPU_ACTIVATIONS = ("gelu", "relu")


def _misfit(layer: Any, x: Tensor, activations: tuple[str, ...]) -> str:
    """Why a layer without called parts is not of the form that the whole-layer kernels have."""
    attention, width = layer.attention, x.shape[-1]
    if layer.activation not in activations:
        return f"the whole-layer kernels have no {layer.activation}"
    if isinstance(attention.scale, Tensor):
        return "attention's scale is a tensor"
    projections = (attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj)
    if any(affine.weight.shape != (width, width) for affine in projections):
        return "attention has another width than the layer"
    dtype, device = attention.q_proj.weight.dtype, x.device
    for part in (*projections, layer.fc1, layer.fc2, layer.attn_norm, layer.ffn_norm):
        if part.weight.dtype is not dtype or part.weight.device != device:
            return "the weights differ in dtype or device"
    return ""


@torch.compiler.assume_constant_result
def _fp32_beats(dtype: torch.dtype, inputs: int, outputs: int) -> bool:
    """Whether the C++ layer beats torch's products in autocast's dtype. On x86 those are slower
    than fp32 without instructions of their own, and for a narrow layer the casts cost more."""
    if C.linear_is_narrow(inputs, outputs):
        return C.linear_is_faster(inputs, outputs)
    native = dtype is torch.bfloat16 and C.has_dot_instruction("bf16")
    return C.active_isa().startswith("avx") and not native


@torch.compiler.assume_constant_result
def _is_narrow(inputs: int, outputs: int) -> bool:
    return C.linear_is_narrow(inputs, outputs)


def is_narrow(layer: Any) -> bool:
    hidden, width = map(operator.index, layer.fc1.weight.shape)
    return _is_narrow(width, hidden)


def cpu_layer_products(layer: Any) -> torch.dtype:
    hidden, width = map(operator.index, layer.fc1.weight.shape)
    wanted = autocast_dtype("cpu") is torch.bfloat16
    return torch.bfloat16 if wanted and linear_is_faster(width, hidden, "bf16") else torch.float32


def _cpu_layer_obstacle(layer: Any, x: Tensor, table: Tensor) -> str:
    weight = layer.fc1.weight
    if not x.dtype is table.dtype is weight.dtype is torch.float32:
        return "the C++ layer takes fp32 alone"
    hidden, width = map(operator.index, weight.shape)
    if x.dim() != 2 or not x.shape[0] or width % C.PANEL or hidden % C.PANEL:
        return f"the C++ layer needs tokens, and widths that are multiples of {C.PANEL}"
    if half := autocast_dtype("cpu"):
        wins = cpu_layer_products(layer) is torch.bfloat16 or _fp32_beats(half, width, hidden)
        return "" if wins else f"torch's {half} products are faster"
    if linear_is_faster(width, hidden):
        return ""
    return f"torch's own product is as fast for {width} x {hidden}"


def _triton_layer_obstacle(layer: Any, x: Tensor, table: Tensor) -> str:
    """The kernels trust shapes, so whatever torch would broadcast or refuse goes step by step."""
    q, k, v, out, _, heads, _ = layer.attention
    hidden, width = layer.fc1.weight.shape[0], x.shape[-1]
    dtype, device = q.weight.dtype, x.device
    if width > WIDEST:
        return f"Triton's LayerNorm takes widths up to {WIDEST}"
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
    return "" if fits else "the shapes or the table are not those of Triton's layer"


def _check_layer(
    route: Route, layer: Any, x: Tensor, table: Tensor, layout: PairLayout | None
) -> Route:
    attention, weight = layer.attention, layer.fc1.weight
    rates = (attention.dropout, layer.dropout, layer.activation_dropout)
    affines = (attention.q_proj, attention.out_proj, layer.fc1, layer.fc2)
    return checked(
        route,
        "auto",
        "layer.triton:trial",
        [x, table, *[affine.weight for affine in affines]],
        weight.dtype,
        autocast_dtype(weight.device.type),
        weight.shape[0],
        attention.heads,
        layer.pre_norm,
        layer.activation,
        "".join(["1" if p else "0" for p in rates]),
        "".join(["0" if affine.bias is None else "1" for affine in affines]),
        table.dtype,
        *ids_variant(layout),
        torch.is_grad_enabled() and table.requires_grad,
    )


def choose_layer(
    backend: str, layer: Layer, x: Tensor, table: Tensor, layout: PairLayout | None = None
) -> Route:
    """A backend's kernel for the whole layer, or "steps". Without a layout, for a usual one."""
    called = called_parts(layer)
    if called:
        return Route("steps", "; ".join(f"{name} {part.reason}" for name, part in called))
    route = chooser.choose(backend, x, table)
    reason = route.reason or _misfit(
        layer, x, ACTIVATIONS if route.name == "triton" else _CPU_ACTIVATIONS
    )
    if route.name == "cpu":
        reason = reason or _cpu_layer_obstacle(layer, x, table)
        if not reason and autocast_dtype("cpu"):
            products = "bf16" if cpu_layer_products(layer) is torch.bfloat16 else "fp32"
            return Route("cpu", f"products in {products}, all else in fp32")
    if route.name == "triton":
        reason = reason or _triton_layer_obstacle(layer, x, table)
        if not reason and backend == "auto":
            reason = _check_layer(route, layer, x, table, layout).reason
    return Route("steps", reason) if reason else route
