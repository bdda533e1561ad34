"""The bias table in one launch. Its gradient is `row_sums.sum_by_row` and two matmuls."""

import triton
import triton.language as tl

from ..common import cast, dot, loop_bound
from ..launching import cache_launches
from .embedding import joined_row, look_up

_ANY_SIZE = "relations hops masked_from longest spatial_size spatial_padding edge_size".split()


@cache_launches
@triton.jit(do_not_specialize=_ANY_SIZE)
def relation_table(
    spatial: tl.tensor,
    vnode: tl.tensor,
    edges: tl.tensor,
    hop_weights: tl.tensor,
    distances: tl.tensor,
    relation_edges: tl.tensor,
    edge_rows: tl.tensor,
    out: tl.tensor,
    joined_rows: tl.tensor,
    factors: tl.tensor,
    relations: tl.int32,
    hops: tl.int32,
    masked_from: tl.int32,
    longest: tl.int32,
    spatial_size: tl.int32,
    spatial_padding: tl.int32,
    edge_size: tl.int32,
    VNODE_DISTANCE: tl.constexpr,
    SHIFT: tl.constexpr,
    FEATURES: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Writes `out` [relations, heads]. `joined_rows` and `factors` [lookups, relations] record each
    relation's lookups for the backward pass.

    They index a concatenation of the spatial table, the VNode's row and one edge table per hop.
    """
    items = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    heads = tl.program_id(1) * LANES + tl.arange(0, LANES)
    exists = items < relations
    records = items < tl.where(tl.program_id(1) == 0, relations, 0)
    distance = tl.load(distances + items, exists, 0).to(tl.int64)
    is_vnode = exists & (distance == VNODE_DISTANCE)
    is_masked = ~is_vnode & (distance >= masked_from)
    is_path = exists & ~is_vnode & ~is_masked
    factor = 1.0 / (tl.minimum(tl.maximum(distance, 1), longest) * FEATURES).to(tl.float32)

    path = tl.zeros([ROWS, LANES], tl.float32)
    for hop in range(0, loop_bound(hops)):
        types = tl.load(relation_edges + items * hops + hop, is_path, 0).to(tl.int64)
        # Without hop weights, a head reads only its own column.
        for first in range(0, LANES if hop_weights is None else HEADS, LANES):
            inner = heads if hop_weights is None else first + tl.arange(0, LANES)
            summed = tl.zeros([ROWS, LANES], tl.float32)
            for feature in range(FEATURES):
                rows = tl.load(edge_rows + types * FEATURES + feature, is_path, 0).to(tl.int64)
                summed += look_up(edges, edge_size, rows, is_path, inner, HEADS)
                if joined_rows is not None:
                    at = (1 + hop * FEATURES + feature) * relations.to(tl.int64) + items
                    # The padding row has no gradient itself, but gives the hop weights one.
                    copy = spatial_size + 1 + hop * edge_size
                    joined = joined_row(rows, is_path, edge_size, -1, copy)
                    tl.store(joined_rows + at, joined, records)
                    tl.store(factors + at, factor, records)
            if hop_weights is None:
                path += summed
            else:
                offsets = (hop * HEADS + inner[:, None]) * HEADS + heads[None, :]
                inside = (inner[:, None] < HEADS) & (heads[None, :] < HEADS)
                weights = tl.load(hop_weights + offsets, inside, 0.0).to(tl.float32)
                path = dot(summed, weights, path, "ieee")

    table = look_up(spatial, spatial_size, distance + SHIFT, is_path, heads, HEADS)
    table += look_up(vnode, 1, tl.zeros_like(items), is_vnode, heads, HEADS)
    table += tl.where(is_path[:, None], path * factor[:, None], 0.0)
    table = tl.where(is_masked[:, None], float("-inf"), table)
    out += items[:, None] * HEADS + heads[None, :]
    tl.store(out, cast(table, out.dtype.element_ty), exists[:, None] & (heads[None, :] < HEADS))
    if joined_rows is not None:
        joined = joined_row(distance + SHIFT, is_path, spatial_size, spatial_padding, 0)
        tl.store(joined_rows + items, tl.where(is_vnode, spatial_size, joined), records)
        tl.store(factors + items, 1.0, records)
