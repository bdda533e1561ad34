"""Attention's forward pass. A program owns one tile of queries of one graph and head."""

import triton
import triton.language as tl

from .blocks import biased_scores, dot, keeps, load_item, load_rows, loop_bound, narrow, store_rows

# A finite floor under the running maximum makes every masked weight exp(-inf), never exp(NaN).
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit(do_not_specialize=["first_item", "relations", "threshold"])
def attention_forward(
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
    out: tl.tensor,
    first_item: tl.int64,
    WHOLE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`table` is [heads, relations]. WHOLE says that the graph fits the tile."""
    head = tl.program_id(0) % HEADS
    token, size, pitch, pair, start = load_item(items, first_item + tl.program_id(0) // HEADS)
    k += token * k_stride + head * DIM
    v += token * v_stride + head * DIM
    table += head.to(tl.int64) * relations
    rows = start + tl.arange(0, TILE)
    queries = load_rows(q + token * q_stride + head * DIM, q_stride, rows, size, DIM, WIDTH)

    peak = tl.full([TILE], LOWEST, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    sums = tl.zeros([TILE, WIDTH], tl.float32)
    for first_key in range(0, TILE if WHOLE else loop_bound(size), TILE):
        keys = first_key + tl.arange(0, TILE)
        k_tile = load_rows(k, k_stride, keys, size, DIM, WIDTH)
        v_tile = load_rows(v, v_stride, keys, size, DIM, WIDTH)
        scores = biased_scores(
            queries, k_tile, table, ids + pair, rows, keys, size, pitch, scale, PRECISION
        )
        top = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - top[:, None])
        if not WHOLE:
            decay = tl.exp(peak - top)
            total *= decay
            sums *= decay[:, None]
        peak = top
        total += tl.sum(weights, 1)
        if seed is not None:
            weights = tl.where(keeps(seed, token + rows, head, keys, threshold), weights, 0.0)
        sums = dot(narrow(weights, v_tile.dtype), v_tile, sums, PRECISION)

    inverse_total = 1.0 / tl.where(total == 0.0, float("inf"), total)
    sums *= (inverse_total * keep_scale)[:, None]
    store_rows(out + (token * HEADS + head) * DIM, sums, rows, size, HEADS, DIM)
    stats += (token + rows) * (2 * HEADS) + head
    tl.store(stats, peak, rows < size)
    tl.store(stats + HEADS, inverse_total, rows < size)
