"""Attention's backward pass. Every program owns what it writes, so there are no atomics.

A program owns one tile of tokens of one graph and head, both as queries and as keys. The graph's
pairs form a grid of square blocks. The program visits its own row of blocks for grad_q, and its own
column for grad_k and grad_v. The diagonal block serves both, and most molecules have no other.
"""

import triton
import triton.language as tl

from ..common import cast, keep_mask, loop_bound
from ..launching import cache_launches
from .forward import UNALIGNED, VARYING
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

# The tables' gradients take the pairs in windows of at most this many.
WINDOW_PAIRS = 1 << 22
_BEYOND_WINDOW = tl.constexpr(2 * WINDOW_PAIRS)


@triton.jit
def _load_queries(
    sources: tl.tuple,
    first: tl.tensor,
    size: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Loads a tile's q and grad_out, and each row's row_max, inverse_sum and delta.

    delta is grad_out . out. Rows outside the graph get zero weights. A graph of one tile does not
    read `out`, since `_block_gradients` computes its delta.
    """
    q, stride, out, grad_out, stats = sources
    grad_outs = load_rows(grad_out, HEADS * DIM, first, size, DIM, WIDTH)
    outs = load_rows(out, HEADS * DIM, first, tl.where(size > TILE, size, 0), DIM, WIDTH)
    rows = first + tl.arange(0, TILE)
    stats += rows.to(tl.int64) * (2 * HEADS)
    return (
        load_rows(q, stride, first, size, DIM, WIDTH),
        grad_outs,
        tl.load(stats, rows < size, float("inf")),
        tl.load(stats + HEADS, rows < size, 0.0),
        tl.sum(outs.to(tl.float32) * grad_outs.to(tl.float32), 1),
    )


@triton.jit
def _window_offsets(corner: tl.tensor, block: tl.tuple, window_size: tl.tensor) -> tl.tuple:
    """[TILE, TILE]: the offsets of a block's pairs in a window, given that of its corner, and a
    mask of those that exist and lie in the window."""
    rows_left, keys_left, pitch = block
    rows, keys = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    # Spare tokens have only the diagonal. A huge pitch moves all else out of the window, so that
    # one comparison per pair is enough.
    step = tl.where(pitch > 0, pitch, _BEYOND_WINDOW)
    offsets = corner + keys * (1 + pitch - step) + rows * step
    end = corner + (tl.minimum(rows_left, TILE) - 1) * pitch + keys + 1
    end = tl.where(keys < keys_left, tl.maximum(tl.minimum(end, window_size), 0), 0)
    return offsets, offsets.to(tl.uint32) < end.to(tl.uint32)


@triton.jit
def _block_gradients(
    loaded: tl.tuple,
    k_tile: tl.tensor,
    v_tile: tl.tensor,
    first_row: tl.tensor,
    first_key: tl.tensor,
    graph: tl.tuple,
    biases: tl.tuple,
    table: tl.tensor,
    score_factor: tl.tensor,
    weight_factor: tl.tensor,
    seed: tl.tensor,
    scalars: tl.tuple,
    d_pairs: tl.tensor,
    window: tl.tuple,
    DIAGONAL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """For one block of pairs: the gradients of scale * q.k, and the weights that multiply v. The
    pairs' shares of the tables' gradients go to `d_pairs`."""
    queries, grad_outs, row_max, inverse_sum, delta = loaded
    token, size, first_pair, pitch, head = graph
    threshold, keep_scale, scale = scalars
    # This changes nothing, but keeps the compiler from holding all that follows from the pitch in
    # registers over a loop.
    pitch = tl.minimum(pitch, pitch + tl.minimum(size - first_row, size - first_key))
    rows, keys = first_row + tl.arange(0, TILE), key_indices(first_key, pitch)
    corner = first_pair + pitch.to(tl.int64) * first_row + first_key
    block = size - first_row, size - first_key, pitch
    found = find_relations(biases, corner, block)
    bias = load_biases(table, found, block)
    products = matmul(queries, tl.trans(k_tile), None, PRECISION) * scale
    scores = times_factor(products, score_factor, found) + bias
    weights = exp(scores - row_max[:, None]) * inverse_sum[:, None]
    dropped = weights
    if seed is not None:
        dropped = tl.where(
            keep_mask(seed, token + rows, head, keys, threshold), dropped * keep_scale, 0.0
        )
    grad_weight_factor = dropped * matmul(grad_outs, tl.trans(v_tile), None, PRECISION)
    shares = times_factor(grad_weight_factor, weight_factor, found)
    if DIAGONAL:
        # If the block holds the whole row, this delta is free of the rounding in `out`.
        delta = tl.where(size > TILE, delta, tl.sum(shares, 1))
    grad_scores = shares - weights * delta[:, None]
    if d_pairs is not None:
        window_start, window_size, table_step = window
        offsets, inside = _window_offsets((corner - window_start).to(tl.int32), block, window_size)
        tl.store(d_pairs + offsets, cast(grad_scores, queries.dtype), inside)
        if score_factor is not None:
            d_pairs += table_step
            tl.store(d_pairs + offsets, cast(grad_scores * products, queries.dtype), inside)
        if weight_factor is not None:
            d_pairs += table_step
            tl.store(d_pairs + offsets, cast(grad_weight_factor, queries.dtype), inside)
    return (
        cast(times_factor(grad_scores, score_factor, found), queries.dtype),
        cast(times_factor(dropped, weight_factor, found), queries.dtype),
    )


@cache_launches
@triton.jit(
    do_not_specialize=[*VARYING, "window_start", "window_size"],
    do_not_specialize_on_alignment=UNALIGNED,
)
def attention_backward(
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
    grad_out: tl.tensor,
    grad_qkv: tl.tensor,
    d_pairs: tl.tensor,
    window_start: tl.int64,
    window_size: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`grad_qkv` is [tokens, 3, heads, dim]. `d_pairs` is [tables, heads, window_size]. For a
    window of pairs, it receives their shares of the gradients of the table and then of each given
    factor. With it, only tiles that overlap the window run."""
    head = tl.program_id(0) % HEADS
    token, size, start, pair, pitch = load_tile(tiles, tl.program_id(0) // HEADS)
    idle = size == 0
    if d_pairs is not None:
        end = pair + (tl.minimum(size - start, TILE) - 1) * pitch + size
        idle = idle | (end <= window_start) | (pair >= window_start + window_size)
        d_pairs += head.to(tl.int64) * window_size
    if idle:
        return
    source, own = token * stride + head * DIM, (token * HEADS + head) * DIM
    k += source
    v += source
    sources = q + source, stride, out + own, grad_out + own, stats + token * (2 * HEADS) + head
    graph = token, size, pair - start.to(tl.int64) * pitch, pitch, head
    biases = ids, relations, relation_stride, head.to(tl.int64) * head_stride
    scalars = threshold, keep_scale, scale
    window = window_start, window_size, tl.cast(window_size, tl.int64) * HEADS

    # In fp32, this tile's rows would spill if they stayed in registers over a loop. So each step
    # reads them again, from `start` in a form that the compiler cannot move out of the loop.
    RELOADS: tl.constexpr = q.dtype.element_ty == tl.float32

    # Both loops count the graph's other tiles, and step over this one.
    loaded = _load_queries(sources, start, size, HEADS, DIM, WIDTH)
    grad_queries = tl.zeros([TILE, WIDTH], tl.float32)
    for step in range(TILE, loop_bound(size), TILE):
        first = tl.where(step > start, step, step - TILE)
        own_rows, again = loaded, tl.minimum(start, start + step)
        if RELOADS:
            own_rows = _load_queries(sources, again, size, HEADS, DIM, WIDTH)
        other_k = load_rows(k, stride, first, size, DIM, WIDTH)
        other_v = load_rows(v, stride, first, size, DIM, WIDTH)
        grad_row, _ = _block_gradients(
            own_rows, other_k, other_v, start, first, graph, biases, table, score_factor,
            weight_factor, seed, scalars, d_pairs, window, False, PRECISION,
        )  # fmt: skip
        if grad_qkv is not None:
            grad_queries = matmul(grad_row, other_k, grad_queries, PRECISION)

    k_tile = load_rows(k, stride, start, size, DIM, WIDTH)
    v_tile = load_rows(v, stride, start, size, DIM, WIDTH)
    if RELOADS:
        loaded = _load_queries(sources, tl.minimum(start, start + size), size, HEADS, DIM, WIDTH)
    grad_scores, dropped = _block_gradients(
        loaded, k_tile, v_tile, start, start, graph, biases, table, score_factor,
        weight_factor, seed, scalars, d_pairs, window, True, PRECISION,
    )  # fmt: skip
    if grad_qkv is not None:
        grad_qkv += (token * (3 * HEADS) + head) * DIM
        grad_queries = matmul(grad_scores, k_tile, grad_queries, PRECISION)
        store_rows(grad_qkv, grad_queries * scale, start, size, 3 * HEADS * DIM, DIM)
        grad_keys = matmul(tl.trans(grad_scores), loaded[0], None, PRECISION)
        grad_values = matmul(tl.trans(dropped), loaded[1], None, PRECISION)
        for step in range(TILE, loop_bound(size), TILE):
            first = tl.where(step > start, step, step - TILE)
            others = _load_queries(sources, first, size, HEADS, DIM, WIDTH)
            own_k, own_v, again = k_tile, v_tile, tl.minimum(start, start + step)
            if RELOADS:
                own_k = load_rows(k, stride, again, size, DIM, WIDTH)
                own_v = load_rows(v, stride, again, size, DIM, WIDTH)
            grad_column, dropped_column = _block_gradients(
                others, own_k, own_v, first, start, graph, biases, table, score_factor,
                weight_factor, seed, scalars, None, window, False, PRECISION,
            )  # fmt: skip
            grad_keys = matmul(tl.trans(grad_column), others[0], grad_keys, PRECISION)
            grad_values = matmul(tl.trans(dropped_column), others[1], grad_values, PRECISION)
        store_rows(grad_qkv + HEADS * DIM, grad_keys * scale, start, size, 3 * HEADS * DIM, DIM)
        store_rows(grad_qkv + 2 * HEADS * DIM, grad_values, start, size, 3 * HEADS * DIM, DIM)
