"""Chooses between a kernel for the whole layer and running it step by step."""

from torch import Tensor

from ...kernels.options import ACTIVATIONS
from ...layout import PairLayout
from ..chooser import Route, choose
from ..description import Layer
from . import cpu, triton
from .grouping import AlikeLayers, group_layers


def choose_group(
    backend: str, group: AlikeLayers, x: Tensor, table: Tensor, layout: PairLayout | None
) -> Route:
    """The backend that runs these layers fused, or "steps"."""
    form = group.form
    if isinstance(form, str):
        return Route("steps", form)
    route, activation = choose(backend, x, table), form.options.activation
    if route.reason:
        reason = route.reason
    elif activation not in (cpu.ACTIVATIONS if route.name == "cpu" else ACTIVATIONS):
        reason = f"the fused layers have no {activation}"
    elif x.dim() != 2 or x.shape[1] != form.width or x.device != form.device:
        reason = "the states differ from the weights in width or device"
    elif route.name == "cpu":
        reason, route = cpu.obstacle(form, x, table), Route("cpu", cpu.describe_precision(form))
    else:
        reason = triton.obstacle(backend, form, [x, table, *group.parameters], layout)
    return Route("steps", reason) if reason else route


def choose_layer(backend: str, layer: Layer, x: Tensor, table: Tensor) -> Route:
    """The route of one layer, for a typical layout."""
    return choose_group(backend, group_layers([layer])[0], x, table, None)
