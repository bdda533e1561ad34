"""A described layer with its weights packed, as csrc/frozen/layers.h takes it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import C
from ..ops.description import LinearWeights, Norm
from .packing import Packed, pack, pad

NO_GRADIENTS = "a frozen model has no gradients; train the model and freeze again"


class PackedLayer(NamedTuple):
    heads: int
    dim: int
    group: int
    hidden: int
    project: Packed
    merge: Packed
    expand: Packed
    contract: Packed
    first_norm: Norm
    second_norm: Norm
    activation: str
    pre_norm: bool


def refusal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"cannot freeze: {name} {reason}, and a frozen model calls no modules; undo that "
        "(merge adapters, remove hooks), or run the model as it is"
    )


def copied(x: Tensor) -> Tensor:
    """In fp32 on the CPU, and safe from later changes to the model."""
    return x.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)


def copied_norm(norm: Norm) -> Norm:
    return Norm(copied(norm.weight), copied(norm.bias), norm.eps)


def copied_linear(affine: LinearWeights) -> tuple[Tensor, Tensor]:
    weight = copied(affine.weight)
    return weight, weight.new_zeros(len(weight)) if affine.bias is None else copied(affine.bias)


def as_fields(value: Any) -> Any:
    """What the extension reads by name: dicts for named tuples, and arrays for tensors."""
    if isinstance(value, Tensor):
        return value.numpy()
    if isinstance(value, list):
        return list(map(as_fields, value))
    if isinstance(value, tuple):
        return dict(zip(value._fields, map(as_fields, value), strict=True))  # type: ignore[attr-defined]
    return value


def pack_layer(layer: Any, format: str) -> PackedLayer:
    """Takes a `Layer` without called parts, and leaves its dropouts out."""
    attention, heads = layer.attention, layer.attention.heads
    q, k, v, merge = map(
        copied_linear, (attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj)
    )
    width = len(layer.attn_norm.weight)
    if any(weight.shape != (width, width) for weight, _ in (q, k, v, merge)) or width % heads:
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
        project=pack(weight, bias, format),
        merge=pack(merge[0][:, order], merge[1], format),
        expand=pack(*copied_linear(layer.fc1), format),
        contract=pack(*copied_linear(layer.fc2), format),
        first_norm=copied_norm(layer.attn_norm),
        second_norm=copied_norm(layer.ffn_norm),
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
