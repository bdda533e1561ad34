"""Finds consecutive layers that are alike, so that they are routed and run together.

Nothing here is cached. `parameter.data = ...` changes a weight's shape, dtype or device without a
trace, so a cache would have to read all that this module reads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...kernels.layer.tensors import LayerOptions, LayerWeights
from ..description import Layer, called_parts


class Form(NamedTuple):
    """All that the choice of a fused kernel needs to know of a layer."""

    options: LayerOptions
    """Its dtype is that of the weights."""
    present: str
    """Which weights the layer has: see `LayerWeights.flags`."""
    width: int
    hidden: int
    device: Any


class AlikeLayers(NamedTuple):
    layers: list[Layer]
    form: Form | str
    """What the layers share. A string says why no fused kernel takes the one layer."""
    parameters: list[Tensor]
    """With a `Form`, the weights that are present, layer after layer."""


def _split(layer: Any) -> tuple[Form | str, list[Tensor]]:
    """A layer's form and weights. The kernels check no shapes, so a layer with anything that torch
    would broadcast or refuse gets a reason instead."""
    if called := called_parts(layer):
        return "; ".join([f"{name} {part.reason}" for name, part in called]), []
    attention, attn_norm, fc1, activation, activation_dropout, fc2, ffn_norm, dropout, pre = layer
    q, k, v, out, attention_dropout, heads, scale = attention
    if isinstance(scale, Tensor):
        return "attention's scale is a tensor", []
    like = fc1.weight
    (hidden, width), dtype, device = like.shape, like.dtype, like.device
    square, vector = (width, width), (width,)
    # In the order of `LayerWeights`.
    expected = (
        (q.weight, square), (k.weight, square), (v.weight, square),
        (q.bias, vector), (k.bias, vector), (v.bias, vector),
        (out.weight, square), (like, (hidden, width)), (fc2.weight, (width, hidden)),
        (out.bias, vector), (fc1.bias, (hidden,)), (fc2.bias, vector),
        (attn_norm.weight, vector), (attn_norm.bias, vector),
        (ffn_norm.weight, vector), (ffn_norm.bias, vector),
    )  # fmt: skip
    parameters, present = [], ""
    for x, shape in expected:
        if x is not None:
            if x.shape != shape:
                name = LayerWeights._fields[len(present)]
                return f"{name} is {list(x.shape)}, not {list(shape)}", []
            if x.dtype is not dtype or x.device != device:
                return "the weights differ in dtype or device", []
            if len(shape) == 1 and not x.is_contiguous():
                return f"{LayerWeights._fields[len(present)]} is not contiguous", []
            parameters.append(x)
        present += "0" if x is None else "1"
    epsilons, rates = (
        (attn_norm.eps, ffn_norm.eps),
        (attention_dropout, dropout, activation_dropout),
    )
    options = LayerOptions(dtype, heads, float(scale), pre, activation, *epsilons, *rates)
    return Form(options, present, width, hidden, device), parameters


def group_layers(layers: Sequence[Layer]) -> list[AlikeLayers]:
    groups: list[AlikeLayers] = []
    for layer in layers:
        form, parameters = _split(layer)
        if groups and type(form) is type(groups[-1].form) is Form and form == groups[-1].form:
            groups[-1].layers.append(layer)
            groups[-1].parameters.extend(parameters)
        else:
            groups.append(AlikeLayers([layer], form, parameters))
    return groups
