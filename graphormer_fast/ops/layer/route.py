"""Chooses between a kernel for the whole layer and running it step by step."""

from typing import Any

from torch import Tensor

from ...kernels.options import ACTIVATIONS
from ...layout import PairLayout
from ..chooser import Route, choose
from ..description import Layer, called_parts
from . import cpu, triton


def _common_obstacle(layer: Any, x: Tensor, activations: tuple[str, ...]) -> str:
    """Says why a layer lacks the form that the fused layers of every backend need, or returns
    ""."""
    attention, width = layer.attention, x.shape[-1]
    if layer.activation not in activations:
        return f"the fused layers have no {layer.activation}"
    if isinstance(attention.scale, Tensor):
        return "attention's scale is a tensor"
    projections = (attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj)
    if any(linear.weight.shape != (width, width) for linear in projections):
        return "attention has another width than the layer"
    dtype, device = attention.q_proj.weight.dtype, x.device
    for part in (*projections, layer.fc1, layer.fc2, layer.attn_norm, layer.ffn_norm):
        if part.weight.dtype is not dtype or part.weight.device != device:
            return "the weights differ in dtype or device"
    return ""


def choose_layer(
    backend: str, layer: Layer, x: Tensor, table: Tensor, layout: PairLayout | None = None
) -> Route:
    """The backend that runs this layer fused, or "steps". Without a layout, a typical one is
    assumed."""
    called = called_parts(layer)
    if called:
        return Route("steps", "; ".join(f"{name} {part.reason}" for name, part in called))
    route = choose(backend, x, table)
    if route.name == "cpu":
        reason = _common_obstacle(layer, x, cpu.ACTIVATIONS) or cpu.obstacle(layer, x, table)
        return Route("steps", reason) if reason else Route("cpu", cpu.describe_precision(layer))
    reason = (
        route.reason
        or _common_obstacle(layer, x, ACTIVATIONS)
        or triton.obstacle(backend, layer, x, table, layout)
    )
    return Route("steps", reason) if reason else route
