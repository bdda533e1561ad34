"""Attention in the C++ kernels. They compute in fp32; half types are converted on the way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import C
from ..arrays import array, dropout_options, empty
from .definition import ATTENTION, TABLES, Attention


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Skips a `to` that would do nothing, since on small molecules its overhead is measurable."""
    return x if x.dtype is dtype else x.to(dtype)


def _rows(x: Tensor) -> Any:
    """[tokens, heads, dim] as an fp32 array. The token axis may be strided, as in a fused qkv."""
    x = _as(x, torch.float32)
    return (x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()).numpy(force=True)


def _arguments(inputs: Attention) -> dict[str, Any]:
    return {
        "q": _rows(inputs.q),
        "k": _rows(inputs.k),
        "v": _rows(inputs.v),
        "table": array(inputs.table),
        "score_factor": array(inputs.score_factor),
        "weight_factor": array(inputs.weight_factor),
        "ids": inputs.layout.ids.contiguous().numpy(),
        "sizes": inputs.layout.sizes.numpy(),
        "scale": inputs.scale,
        **dropout_options(inputs.dropout, inputs.seed),
    }


def _forward(inputs: Attention, save: bool) -> list[Tensor]:
    q = inputs.q
    out, stats = empty(q), empty(q, q.shape[0], 2, q.shape[1])
    C.attention_forward(out=out.numpy(), stats=stats.numpy(), **_arguments(inputs))
    return [_as(out, q.dtype), stats][: 1 + save]


def _backward(
    inputs: Attention, outputs: Sequence[Tensor], grad_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    needs_qkv = not needs.isdisjoint("qkv")
    found = {name: empty(getattr(inputs, name)) for name in needs.union("qkv" * needs_qkv)}
    C.attention_backward(
        out=_rows(outputs[0]),
        stats=array(outputs[1]),
        grad_out=_rows(grad_out),
        grad_qkv=[found[name].numpy() for name in "qkv"] if needs_qkv else None,
        **{f"grad_{name}": array(found.get(name)) for name in TABLES},
        distinct_ids=inputs.layout.distinct,
        **_arguments(inputs),
    )
    return {name: _as(gradient, getattr(inputs, name).dtype) for name, gradient in found.items()}


ATTENTION.register("cpu", _forward, _backward)


def describe_kernel(heads: int, head_dim: int) -> str:
    """Says which of the two C++ kernels this shape takes."""
    small, large = (C.attention_kernel(heads, head_dim, size) for size in (1, 1 << 14))
    other = "" if small == large else f", or {large} for large graphs"
    return f"{small} in the vector lanes{other}"
