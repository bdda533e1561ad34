"""Attention's backward pass. Every program owns what it writes, so there are no atomics."""

import triton
import triton.language as tl

from .blocks import (
    ALIGNMENT,
    biased_scores,
    dot,
    keeps,
    load_item,
    load_rows,
    loop_bound,
    narrow,
    pair_tile,
    store_rows,
)


@triton.jit
def _load_stats(
    stats: tl.tensor, rows: tl.tensor, size: tl.tensor, HEADS: tl.constexpr
) -> tl.tuple:
    """Each row's peak and inverse total, as columns. Rows outside the graph get zero weights."""
    stats += rows.to(tl.int64) * (2 * HEADS)
    peak = tl.load(stats, rows < size, float("inf"))
    return peak[:, None], tl.load(stats + HEADS, rows < size, 0.0)[:, None]


@triton.jit(do_not_specialize=["first_item", "relations", "threshold", "chunk_start", "chunk_size"])
def attention_backward_queries(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    table: tl.tensor,
    relations: tl.int64,
    ids: tl.tensor,
    items: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int32,
    keep_scale: tl.tensor,
    scale: tl.tensor,
    stats: tl.tensor,
    d_out: tl.tensor,
    deltas: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    d_q: tl.tensor,
    out: tl.tensor,
    d_pairs: tl.tensor,
    chunk_start: tl.int64,
    chunk_size: tl.int64,
    first_item: tl.int64,
    WHOLE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """For a tile of queries: d_q, and the scores' gradients as [heads, chunk_size].

    A WHOLE graph gets d_k and d_v here too. A larger one leaves `deltas` for the keys' kernel.
    """
    head = tl.program_id(0) % HEADS
    token, size, pitch, pair, start = load_item(items, first_item + tl.program_id(0) // HEADS)
    k += token * k_stride + head * DIM
    v += token * v_stride + head * DIM
    table += head.to(tl.int64) * relations
    own = (token * HEADS + head) * DIM
    rows = start + tl.arange(0, TILE)
    queries = load_rows(q + token * q_stride + head * DIM, q_stride, rows, size, DIM, WIDTH)
    d_outs = load_rows(d_out + own, HEADS * DIM, rows, size, DIM, WIDTH)
    peak, inverse_total = _load_stats(stats + token * (2 * HEADS) + head, rows, size, HEADS)
    if not WHOLE:
        outs = load_rows(out + own, HEADS * DIM, rows, size, DIM, WIDTH)
        delta = tl.sum(outs.to(tl.float32) * d_outs.to(tl.float32), 1)
        tl.store(deltas + (token + rows) * HEADS + head, delta, rows < size)

    d_queries = tl.zeros([TILE, WIDTH], tl.float32)
    for first_key in range(0, TILE if WHOLE else loop_bound(size), TILE):
        keys = first_key + tl.arange(0, TILE)
        k_tile = load_rows(k, k_stride, keys, size, DIM, WIDTH)
        v_tile = load_rows(v, v_stride, keys, size, DIM, WIDTH)
        scores = biased_scores(
            queries, k_tile, table, ids + pair, rows, keys, size, pitch, scale, PRECISION
        )
        weights = tl.exp(scores - peak) * inverse_total
        kept = weights
        if seed is not None:
            kept = tl.where(
                keeps(seed, token + rows, head, keys, threshold), kept * keep_scale, 0.0
            )
        products = kept * dot(d_outs, tl.trans(v_tile), None, PRECISION)
        mean = tl.sum(products, 1) if WHOLE else delta
        d_scores = narrow(products - weights * mean[:, None], queries.dtype)
        if d_pairs is not None:
            offsets, inside = pair_tile(rows, keys, size, pitch)
            first = (head.to(tl.int64) * chunk_size + pair - chunk_start) // ALIGNMENT * ALIGNMENT
            tl.store(d_pairs + first + offsets, d_scores, inside)
        if d_q is not None:
            d_queries = dot(d_scores, k_tile, d_queries, PRECISION)
            if WHOLE:
                d_keys = dot(tl.trans(d_scores), queries, None, PRECISION)
                store_rows(d_k + own, d_keys * scale, keys, size, HEADS, DIM)
                d_values = dot(tl.trans(narrow(kept, queries.dtype)), d_outs, None, PRECISION)
                store_rows(d_v + own, d_values, keys, size, HEADS, DIM)
    if d_q is not None:
        store_rows(d_q + own, d_queries * scale, rows, size, HEADS, DIM)


@triton.jit(do_not_specialize=["first_item", "relations", "threshold"])
def attention_backward_keys(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    table: tl.tensor,
    relations: tl.int64,
    ids: tl.tensor,
    items: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int32,
    keep_scale: tl.tensor,
    scale: tl.tensor,
    stats: tl.tensor,
    d_out: tl.tensor,
    deltas: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    first_item: tl.int64,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """For a tile of keys of a graph that is larger than a tile: d_k and d_v."""
    head = tl.program_id(0) % HEADS
    token, size, pitch, pair, start = load_item(items, first_item + tl.program_id(0) // HEADS)
    q += token * q_stride + head * DIM
    table += head.to(tl.int64) * relations
    own = (token * HEADS + head) * DIM
    keys = start + tl.arange(0, TILE)
    k_tile = load_rows(k + token * k_stride + head * DIM, k_stride, keys, size, DIM, WIDTH)
    v_tile = load_rows(v + token * v_stride + head * DIM, v_stride, keys, size, DIM, WIDTH)

    d_keys = tl.zeros([TILE, WIDTH], tl.float32)
    d_values = tl.zeros([TILE, WIDTH], tl.float32)
    for first_row in range(0, loop_bound(size), TILE):
        rows = first_row + tl.arange(0, TILE)
        queries = load_rows(q, q_stride, rows, size, DIM, WIDTH)
        d_outs = load_rows(d_out + own, HEADS * DIM, rows, size, DIM, WIDTH)
        peak, inverse_total = _load_stats(stats + token * (2 * HEADS) + head, rows, size, HEADS)
        delta = tl.load(deltas + (token + rows) * HEADS + head, rows < size, 0.0)
        scores = biased_scores(
            queries, k_tile, table, ids + pair, rows, keys, size, pitch, scale, PRECISION
        )
        weights = tl.exp(scores - peak) * inverse_total
        kept = weights
        if seed is not None:
            kept = tl.where(
                keeps(seed, token + rows, head, keys, threshold), kept * keep_scale, 0.0
            )
        d_values = dot(tl.trans(narrow(kept, queries.dtype)), d_outs, d_values, PRECISION)
        products = kept * dot(d_outs, tl.trans(v_tile), None, PRECISION)
        d_scores = narrow(products - weights * delta[:, None], queries.dtype)
        d_keys = dot(tl.trans(d_scores), queries, d_keys, PRECISION)
    store_rows(d_k + own, d_keys * scale, keys, size, HEADS, DIM)
    store_rows(d_v + own, d_values, keys, size, HEADS, DIM)
