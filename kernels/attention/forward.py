"""Attention's forward pass. A program owns one tile of queries of one graph and head."""

import triton
import triton.language as tl

from ..common import cast, keep_mask, loop_bound
from ..launching import cache_launches
from .tiles import (
    TILE,
    exp,
    find_relations,
    key_indices,
    load_biases,
    load_rows,
    load_tile,
    matmul,
    store_rows,
    times_factor,
)

# A finite floor under the running maximum makes every masked weight exp(-inf), never exp(NaN).
LOWEST = tl.constexpr(-3.4028234663852886e38)

# These arguments differ between batches or layers, and must not cause a recompilation.
VARYING = ["relations", "relation_stride", "head_stride", "threshold"]
UNALIGNED = ["ids", "table", "score_factor", "weight_factor", "seed"]


@cache_launches
@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def attention_forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    stride: tl.tensor,
    tiles: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    score_factor: tl.tensor,
    weight_factor: tl.tensor,
    relations: tl.int32,
    relation_stride: tl.int32,
    head_stride: tl.int64,
    seed: tl.tensor,
    threshold: tl.int32,
    keep_scale: tl.float32,
    scale: tl.float32,
    out: tl.tensor,
    stats: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """q, k, v and `out` are [tokens, heads, dim], and `stride` is the token stride of q, k and v.
    `stats` is [tokens, 2, heads]: each row's largest score, and the inverse of its softmax sum.
    The factors have the table's strides. Each may be None, which compiles its code away."""
    head = tl.program_id(0) % HEADS
    token, size, start, pair, pitch = load_tile(tiles, tl.program_id(0) // HEADS)
    if size == 0:
        return
    source = token * stride + head * DIM
    biases = ids, relations, relation_stride, head.to(tl.int64) * head_stride
    rows = start + tl.arange(0, TILE)
    queries = load_rows(q + source, stride, start, size, DIM, WIDTH)

    row_max = tl.full([TILE], LOWEST, tl.float32)
    row_sum = tl.zeros([TILE], tl.float32)
    sums = tl.zeros([TILE, WIDTH], tl.float32)
    for first_key in range(0, loop_bound(size), TILE):
        keys = key_indices(first_key, pitch)
        k_tile = load_rows(k + source, stride, first_key, size, DIM, WIDTH)
        v_tile = load_rows(v + source, stride, first_key, size, DIM, WIDTH)
        block = size - start, size - first_key, pitch
        found = find_relations(biases, pair + first_key, block)
        bias = load_biases(table, found, block)
        products = matmul(queries, tl.trans(k_tile), None, PRECISION) * scale
        scores = times_factor(products, score_factor, found) + bias
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = exp(scores - new_max[:, None])
        decay = tl.exp(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * decay + tl.sum(weights, 1)
        weights = times_factor(weights, weight_factor, found)
        if seed is not None:
            weights = tl.where(keep_mask(seed, token + rows, head, keys, threshold), weights, 0.0)
        sums = matmul(cast(weights, v_tile.dtype), v_tile, sums * decay[:, None], PRECISION)

    inverse_sum = 1.0 / tl.where(row_sum == 0.0, float("inf"), row_sum)
    sums *= (inverse_sum * keep_scale)[:, None]
    store_rows(out + (token * HEADS + head) * DIM, sums, start, size, HEADS * DIM, DIM)
    if stats is not None:
        stats += (token + rows) * (2 * HEADS) + head
        tl.store(stats, row_max, rows < size)
        tl.store(stats + HEADS, inverse_sum, rows < size)
