"""Packs a described layer's weights into the form that csrc/frozen/layers.h takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import C
from ..ops.description import LinearWeights, Norm
from .packing import Packed, pack, pad

NO_GRADIENTS = "a frozen model has no gradients; train the model and freeze again"


class PackedLayer(NamedTuple):
    """Mirrors `FrozenLayer` in C++. Pickles hold the fields by position: keep their order."""

    heads: int
    dim: int
    group: int
    hidden: int
    qkv_proj: Packed
    out_proj: Packed
    fc1: Packed
    fc2: Packed
    attn_norm: Norm
    ffn_norm: Norm
    activation: str
    pre_norm: bool


def refusal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"cannot freeze: {name} {reason}, and a frozen model calls no modules; undo that "
        "(merge adapters, remove hooks), or run the model as it is"
    )


def copied(x: Tensor) -> Tensor:
    """An fp32 copy on the CPU, which later changes to the model do not affect."""
    return x.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)


def copied_norm(norm: Norm) -> Norm:
    return Norm(copied(norm.weight), copied(norm.bias), norm.eps)


def copied_linear(linear: LinearWeights) -> tuple[Tensor, Tensor]:
    weight = copied(linear.weight)
    return weight, weight.new_zeros(len(weight)) if linear.bias is None else copied(linear.bias)


def as_fields(value: Any) -> Any:
    """Converts NamedTuples to dicts and tensors to arrays, recursively, for the C++ extension."""
    if isinstance(value, Tensor):
        return value.numpy()
    if isinstance(value, list):
        return list(map(as_fields, value))
    if isinstance(value, tuple):
        return dict(zip(value._fields, map(as_fields, value), strict=True))  # type: ignore[attr-defined]
    return value


def pack_layer(layer: Any, format: str) -> PackedLayer:
    """Packs a `Layer` that has no opaque modules. Its dropouts are left out."""
    attention, heads = layer.attention, layer.attention.heads
    q, k, v, out_proj = map(
        copied_linear, (attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj)
    )
    width = len(layer.attn_norm.weight)
    if any(weight.shape != (width, width) for weight, _ in (q, k, v, out_proj)) or width % heads:
        raise ValueError(f"cannot freeze: attention must be {width} wide, like its layer")

    group = C.folded_group(heads)
    order = torch.arange(width, device="cpu")
    if group:
        order = order.view(heads // group, group, -1).transpose(1, 2).flatten()
    scaled_q = [x * attention.scale for x in q]
    weight, bias = (
        torch.cat([pad(x[order], 0) for x in parts]) for parts in zip(k, v, scaled_q, strict=True)
    )
    return PackedLayer(
        heads=heads,
        dim=width // heads,
        group=group,
        hidden=len(layer.fc1.weight),
        qkv_proj=pack(weight, bias, format),
        out_proj=pack(out_proj[0][:, order], out_proj[1], format),
        fc1=pack(*copied_linear(layer.fc1), format),
        fc2=pack(*copied_linear(layer.fc2), format),
        attn_norm=copied_norm(layer.attn_norm),
        ffn_norm=copied_norm(layer.ffn_norm),
        activation=layer.activation,
        pre_norm=layer.pre_norm,
    )


def check_input(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = getattr(x, "dtype", type(x).__name__)
        raise TypeError(f"{name} must be a floating-point tensor, not {found}")
    if not x.is_cpu:
        raise ValueError(f"{name} is on {x.device}, but a frozen model runs on the CPU")
    if x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} requires a gradient, but a frozen model has none; detach it, or use the "
            "model that was frozen"
        )
