"""Attention in the Triton kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels import launch
from ..op import Kernel, Op
from ..trials import TOKENS, Source
from .op import ATTENTION, Attention


def _forward(inputs: Attention, keep: bool) -> Sequence[Tensor]:
    q, k, v, table, layout, seed, dropout, scale = inputs
    with torch.cuda.device_of(q):
        pairs = launch.prepare(layout, table, shared=False)
        out, stats = launch.forward(q, k, v, pairs, seed, dropout, scale, keep)
    return [out] if stats is None else [out, stats]


def _backward(
    inputs: Attention, outputs: Sequence[Tensor], d_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    q, k, v, table, layout, seed, dropout, scale = inputs
    out, stats = outputs
    with torch.cuda.device_of(q):
        pairs = launch.prepare(layout, table, shared=False)
        sums = launch.BiasGradient(pairs, q.dtype, 1) if "table" in needs else None
        d_qkv = launch.backward(
            q, k, v, pairs, seed, dropout, scale, out, stats, d_out, sums, bool(needs - {"table"})
        )
        found = {} if sums is None else {"table": sums.result().to(table.dtype)}
    return found if d_qkv is None else found | dict(zip("qkv", d_qkv.unbind(1), strict=True))


KERNEL = Kernel(_forward, _backward)


def trial(
    source: Source, dtype: torch.dtype, heads: int, dim: int, drops: bool, grad: bool, *pairs: Any
) -> tuple[Op[Attention], Attention]:
    q, k, v = (source.floats(TOKENS, heads, dim, dtype=dtype, grad=grad) for _ in range(3))
    table, layout = source.pairs(heads, *pairs)
    seed = source.seeds(drops)
    return ATTENTION, Attention(q, k, v, table, layout, seed, 0.25 * drops, dim**-0.5)
