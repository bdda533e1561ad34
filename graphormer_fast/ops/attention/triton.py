"""Attention in the Triton kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...layout import PairLayout
from .. import first_use
from ..op import Op
from ..trials import TOKENS, RandomInputs
from .definition import ATTENTION, Attention


@functools.cache
def _launcher() -> Any:
    """Imported on first use, since Triton may be missing. The cache saves microseconds per call."""
    from ...kernels.attention import launch

    return launch


def _forward(inputs: Attention, save: bool) -> Sequence[Tensor]:
    launch = _launcher()
    q, k, v, table, layout, seed, dropout, scale = inputs
    with torch.cuda.device_of(q):
        pairs = launch.prepare(layout, table, shared=False)
        out, stats = launch.forward(q, k, v, pairs, seed, dropout, scale, save)
    return [out] if stats is None else [out, stats]


def _backward(
    inputs: Attention, outputs: Sequence[Tensor], grad_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    launch = _launcher()
    q, k, v, table, layout, seed, dropout, scale = inputs
    out, stats = outputs
    with torch.cuda.device_of(q):
        pairs = launch.prepare(layout, table, shared=False)
        sums = launch.BiasGradient(pairs, q.dtype, 1) if "table" in needs else None
        grad_qkv = launch.backward(
            q,
            k,
            v,
            pairs,
            seed,
            dropout,
            scale,
            out,
            stats,
            grad_out,
            sums,
            bool(needs - {"table"}),
        )
        found = {} if sums is None else {"table": sums.result().to(table.dtype)}
    return found if grad_qkv is None else found | dict(zip("qkv", grad_qkv.unbind(1), strict=True))


ATTENTION.register("triton", _forward, _backward)


def obstacle(
    backend: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    layout: PairLayout | None,
    drops: bool,
) -> str:
    """Says why the kernels cannot take these inputs, or returns ""."""
    if backend != "auto":
        return ""
    grad = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    pairs = first_use.pairs_variant(table, layout)
    return first_use.obstacle(backend, trial, q.device, q.dtype, *q.shape[1:], drops, grad, *pairs)


def trial(
    source: RandomInputs,
    dtype: torch.dtype,
    heads: int,
    dim: int,
    drops: bool,
    grad: bool,
    *pairs: Any,
) -> tuple[Op[Attention], Attention]:
    q, k, v = (source.floats(TOKENS, heads, dim, dtype=dtype, grad=grad) for _ in range(3))
    table, layout = source.pairs(heads, *pairs)
    seed = source.seeds(drops)
    return ATTENTION, Attention(q, k, v, table, layout, seed, 0.25 * drops, dim**-0.5)
