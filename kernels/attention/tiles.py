"""Device functions that both attention kernels share."""

import triton
import triton.language as tl

from ... import layout
from ..common import cast

TILE = tl.constexpr(layout.TILE)
_FIELDS = tl.constexpr(layout.FIELDS)


@triton.jit
def load_tile(tiles: tl.tensor, index: tl.tensor) -> tl.tuple:
    """One row of `layout.plan_tiles`: token, size, start, pair and pitch."""
    tile = tiles + index.to(tl.int64) * _FIELDS
    size, start = tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    return tl.load(tile), size, start, tl.load(tile + 3), tl.load(tile + 4).to(tl.int32)


@triton.jit
def load_rows(
    base: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads [TILE, WIDTH] of one head, starting at row `first`. Outside the graph it reads
    zeros."""
    rows, dims = tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :]
    base += tl.cast(first, tl.int64) * stride
    return tl.load(base + (rows * stride + dims), (rows < size - first) & (dims < DIM), 0.0)


@triton.jit
def store_rows(
    base: tl.tensor,
    x: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    rows, dims = tl.arange(0, TILE)[:, None], tl.arange(0, x.shape[1])[None, :]
    base += tl.cast(first, tl.int64) * STRIDE
    x = cast(x, base.dtype.element_ty)
    tl.store(base + (rows * STRIDE + dims), x, (rows < size - first) & (dims < DIM))


@triton.jit
def pair_tile(rows_left: tl.tensor, keys_left: tl.tensor, pitch: tl.tensor) -> tl.tuple:
    """For a [TILE, TILE] block of pairs: their offsets from its corner, and a mask of those that
    exist. A pitch of 0 marks spare tokens, for which only the diagonal exists."""
    rows, keys = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    # This changes nothing, but keeps the compiler from holding all offsets in registers over a
    # loop, which made the backward kernel spill.
    pitch = tl.minimum(pitch, pitch + tl.minimum(rows_left, keys_left))
    # Each key sees a range of rows, which is empty outside the graph.
    lowest = tl.where(pitch > 0, 0, keys)
    end = tl.where(keys < keys_left, tl.where(pitch > 0, rows_left, keys + 1), 0)
    return rows * pitch + keys, (rows >= lowest) & (rows < end)


@triton.jit
def key_indices(first: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """[TILE]: each key's index within its graph. A spare token is a graph of its own."""
    return first + tl.where(pitch > 0, tl.arange(0, TILE), 0)


@triton.jit
def find_relations(
    ids: tl.tensor, inside: tl.tensor, relations: tl.tensor, relation_stride: tl.tensor
) -> tl.tuple:
    """For [TILE, TILE] pointers to ids: the offset of each pair's row in a table, whether the table
    has that row, and whether the pair exists."""
    found = tl.load(ids, inside, 0).to(tl.int32)
    return found * relation_stride, found.to(tl.uint32) < tl.cast(relations, tl.uint32), inside


@triton.jit
def times_factor(x: tl.tensor, factor: tl.tensor, found: tl.tuple) -> tl.tensor:
    """[TILE, TILE]: x times each pair's value in one head's `factor`, which may be None."""
    if factor is not None:
        offsets, known, inside = found
        x *= tl.load(factor + offsets, known & inside, 0.0).to(tl.float32)
    return x


@triton.jit
def load_biases(table: tl.tensor, found: tl.tuple) -> tl.tensor:
    """[TILE, TILE]: each pair's value in one head's `table`, and -inf where no pair exists. An id
    outside the table is not followed, and makes its row of the result NaN."""
    offsets, known, inside = found
    bias = tl.load(table + offsets, known, float("nan")).to(tl.float32)
    return tl.where(inside, bias, float("-inf"))
