"""Device functions that both attention kernels share."""

import triton
import triton.language as tl

from ... import layout
from ..common import cast, dot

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
def key_indices(first: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """[TILE]: each key's index within its graph. A spare token is a graph of its own."""
    return first + tl.where(pitch > 0, tl.arange(0, TILE), 0)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` takes three more instructions, to keep results below 2^-126."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _split(x: tl.tensor) -> tl.tuple:
    """An fp32 tensor rounded to TF32, and the remainder."""
    bits = x.to(tl.uint32, bitcast=True) + 0x1000
    high = (bits >> 13 << 13).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b in fp32. PRECISION is one of `tl.dot`'s, or "split" for 3xTF32.

    Triton's own "tf32x3" takes more instructions and registers, to keep an infinite operand from
    giving NaN.
    """
    if PRECISION == "split":
        a_high, a_low = _split(a)
        b_high, b_low = _split(b)
        result = dot(a_low, b_high, dot(a_high, b_low, None, "tf32"), "tf32")
        result = dot(a_high, b_high, result, "tf32")
        if total is not None:
            result += total  # tensor cores truncate their sums, which a long loop would add up
    else:
        result = dot(a, b, total, PRECISION)
    return result


@triton.jit
def find_relations(biases: tl.tuple, corner: tl.tensor, block: tl.tuple) -> tl.tuple:
    """Where a block's pairs are in a table: the head's offset, each pair's further offset as
    [TILE, TILE], and whether the table has that row.

    `corner` is the block's first pair. `block` has the graph's numbers of rows and keys from there
    on, and the pitch. Past those, the last row and key repeat, which costs less than a mask.
    """
    ids, relations, relation_stride, head_offset = biases
    rows_left, keys_left, pitch = block
    rows, keys = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    ids += corner
    ids += tl.minimum(rows, rows_left - 1) * pitch
    found = tl.load(ids + tl.minimum(keys, keys_left - 1)).to(tl.int32)
    known = found.to(tl.uint32) < tl.cast(relations, tl.uint32)
    return head_offset, found * relation_stride, known


@triton.jit
def _look_up(table: tl.tensor, found: tl.tuple) -> tl.tensor:
    """An id outside the table is not followed, and makes its row of the result NaN."""
    head_offset, offsets, known = found
    return tl.load(table + head_offset + offsets, known, float("nan")).to(tl.float32)


@triton.jit
def times_factor(x: tl.tensor, factor: tl.tensor, found: tl.tuple) -> tl.tensor:
    """[TILE, TILE]: x times each pair's value in `factor`, which may be None."""
    if factor is not None:
        x *= _look_up(factor, found)
    return x


@triton.jit
def load_biases(table: tl.tensor, found: tl.tuple, block: tl.tuple) -> tl.tensor:
    """[TILE, TILE]: each pair's value in `table`, and -inf for the keys that a row does not have. A
    pitch of 0 marks spare tokens, which have only the diagonal.

    Call it before q @ k^T. Triton otherwise computes the softmax twice, once in the layout of this
    load and once in the matmul's.
    """
    _, keys_left, pitch = block
    rows, keys = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    first, count = tl.where(pitch > 0, 0, rows), tl.where(pitch > 0, keys_left, 1)
    visible = (keys - first).to(tl.uint32) < count.to(tl.uint32)
    return tl.where(visible, _look_up(table, found), float("-inf"))
