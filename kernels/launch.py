"""Launches the kernels. Same interface as `graphormer_fast.ops.cpu`."""

from typing import Any

import torch
from torch import Tensor

from . import tiles
from .backward import attention_backward_keys, attention_backward_queries
from .forward import attention_forward
from .plan import Chunk, Plan, plan_for
from .table_gradient import add_by_relation


def _shared_arguments(
    qkv: tuple[Tensor, Tensor, Tensor],
    table: Tensor,
    plan: Plan,
    seed: Tensor | None,
    dropout_p: float,
    scale: float,
    stats: Tensor,
) -> tuple[Any, ...]:
    """What every attention kernel's arguments begin with."""
    # Tokens may lie apart, as in a slice of one projection.
    rows = [x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in qkv]
    # A program gathers from one head's biases, so they are made adjacent.
    by_head = table.new_empty(table.shape[::-1], dtype=torch.float32).copy_(table.T)
    threshold = min(int(dropout_p * 2**31), 2**31 - 1)
    keep_scale = 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
    dropout = (seed, threshold, keep_scale)
    strides = [x.stride(0) for x in rows]
    return *rows, *strides, by_head, len(table), plan.ids, plan.items, *dropout, scale, stats


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    ids: Tensor,
    sizes: Tensor,
    seed: Tensor | None,
    dropout_p: float,
    scale: float,
) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = q.shape
    out = q.new_empty(q.shape)
    stats = q.new_empty((tokens, 2, heads), dtype=torch.float32)
    if tokens == 0:
        return out, stats
    with torch.cuda.device_of(q):
        plan = plan_for(q, table, ids, sizes)
        shared = _shared_arguments((q, k, v), table, plan, seed, dropout_p, scale, stats)
        for first, items, tile, whole in plan.launches:
            attention_forward[(items * heads,)](
                *shared, out, first, whole, **tiles.settings(q, tile)
            )
    return out, stats


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    ids: Tensor,
    sizes: Tensor,
    seed: Tensor | None,
    out: Tensor,
    stats: Tensor,
    d_out: Tensor,
    dropout_p: float,
    scale: float,
    distinct_ids: bool,
    needs_qkv: bool,
    needs_table: bool,
) -> list[Tensor]:
    tokens, heads, _ = q.shape
    d_q, d_k, d_v = (q.new_empty(q.shape) if needs_qkv else None for _ in range(3))
    d_table = stats.new_zeros(table.shape) if needs_table else None
    if tokens > 0:
        with torch.cuda.device_of(q):
            plan = plan_for(q, table, ids, sizes)
            shared = (
                *_shared_arguments((q, k, v), table, plan, seed, dropout_p, scale, stats),
                *(d_out.contiguous(), stats.new_empty((tokens, heads)), d_k, d_v),
            )
            _query_pass(plan, shared, d_q, out, d_table, distinct_ids)
            first, items, tile, whole = plan.launches[-1]
            if needs_qkv and not whole:
                attention_backward_keys[(items * heads,)](*shared, first, **tiles.settings(q, tile))
    found = [d_q, d_k, d_v, None if d_table is None else d_table.to(table.dtype)]
    return [gradient for gradient in found if gradient is not None]


def _query_pass(
    plan: Plan,
    shared: tuple[Any, ...],
    d_q: Tensor | None,
    out: Tensor,
    d_table: Tensor | None,
    distinct_ids: bool,
) -> None:
    """Goes chunk by chunk when the table needs a gradient, to bound the scores' gradients."""
    heads = out.shape[1]
    for index, chunk in enumerate([Chunk(plan.launches, 0, 0)] if d_table is None else plan.chunks):
        d_pairs = None if d_table is None else out.new_empty((heads, chunk.size))
        own = (d_q, out, d_pairs, chunk.start, chunk.size)
        for first, items, tile, whole in chunk.launches:
            attention_backward_queries[(items * heads,)](
                *shared, *own, first, whole, **tiles.settings(out, tile)
            )
        if d_table is None or d_pairs is None:
            continue
        if distinct_ids:
            # A row receives one value, and exact zeros from padding, so order cannot matter.
            d_table.index_add_(0, plan.chunk_ids(chunk).int(), d_pairs.T.float())
        else:
            add_by_relation(d_pairs, plan.segments[index], d_table)
