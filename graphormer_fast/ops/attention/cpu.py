"""Attention in the C++ kernels. They compute in fp32; half types are converted on the way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import C
from ..arrays import array, empty, settings
from ..op import Kernel
from .op import Attention


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """On molecules, even a conversion that does nothing is a share of the kernel's time."""
    return x if x.dtype is dtype else x.to(dtype)


def _rows(x: Tensor) -> Any:
    """[tokens, heads, dim] in fp32. Tokens may lie apart, as in a slice of one projection."""
    x = _as(x, torch.float32)
    return (x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()).numpy(force=True)


def _arguments(inputs: Attention) -> dict[str, Any]:
    return {
        "q": _rows(inputs.q),
        "k": _rows(inputs.k),
        "v": _rows(inputs.v),
        "table": array(inputs.table),
        "ids": inputs.layout.ids.contiguous().numpy(),
        "sizes": inputs.layout.sizes.numpy(),
        "scale": inputs.scale,
        **settings(inputs.dropout, inputs.seed),
    }


def _forward(inputs: Attention, keep: bool) -> list[Tensor]:
    q = inputs.q
    out, stats = empty(q), empty(q, q.shape[0], 2, q.shape[1])
    C.attention_forward(out=out.numpy(), stats=stats.numpy(), **_arguments(inputs))
    return [_as(out, q.dtype), stats][: 1 + keep]


def _backward(
    inputs: Attention, outputs: Sequence[Tensor], d_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    found = {name: empty(inputs.q) for name in "qkv"} if needs - {"table"} else {}
    d_table = empty(inputs.table) if "table" in needs else None
    C.attention_backward(
        out=_rows(outputs[0]),
        stats=array(outputs[1]),
        d_out=_rows(d_out),
        d_qkv=[found[name].numpy() for name in "qkv"] if found else None,
        d_table=array(d_table),
        distinct_ids=inputs.layout.distinct,
        **_arguments(inputs),
    )
    found = {name: _as(gradient, inputs.q.dtype) for name, gradient in found.items()}
    return found if d_table is None else found | {"table": _as(d_table, inputs.table.dtype)}


KERNEL = Kernel(_forward, _backward)
