"""Device functions that the kernels share."""

from typing import Any

import triton
import triton.language as tl

from . import tiles

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
ALIGNMENT = tl.constexpr(tiles.SMALLEST_TILE)
# The columns of a work item: see `plan.Plan.items`.
ITEM_FIELDS = tl.constexpr(5)


@triton.jit
def _same(bound: tl.tensor) -> tl.tensor:
    return bound


def _as_integer(bound: Any) -> int:
    """The interpreter of Triton 3.6 cannot pass its own scalars to `range`."""
    return int(bound.handle.data.item() if hasattr(bound, "handle") else bound)


loop_bound = _as_integer if INTERPRETED.value else _same


@triton.jit
def load_item(items: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The graph's first token, size, row pitch and first aligned pair, and the tile's start."""
    item = items + index.to(tl.int64) * ITEM_FIELDS
    size = tl.load(item + 1).to(tl.int32)
    pitch = (size + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT
    start = tl.load(item + 2).to(tl.int32) // ALIGNMENT * ALIGNMENT
    return tl.load(item), size, pitch, tl.load(item + 3) // ALIGNMENT * ALIGNMENT, start


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to nearest even. The interpreter's own cast to bf16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b in fp32. The interpreter would multiply bf16's bit patterns."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def load_rows(
    base: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[rows, WIDTH] of one head of one graph, with zeros outside it."""
    dims = tl.arange(0, WIDTH)[None, :]
    inside = (rows[:, None] < size) & (dims < DIM)
    return tl.load(base + rows.to(tl.int64)[:, None] * stride + dims, inside, 0.0)


@triton.jit
def store_rows(
    base: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, x.shape[1])[None, :]
    inside = (rows[:, None] < size) & (dims < DIM)
    x = narrow(x, base.dtype.element_ty)
    tl.store(base + rows.to(tl.int64)[:, None] * (HEADS * DIM) + dims, x, inside)


@triton.jit
def pair_tile(rows: tl.tensor, keys: tl.tensor, size: tl.tensor, pitch: tl.tensor) -> tl.tuple:
    """A tile's offsets in a graph's aligned pairs, and which exist. Whole vectors do or don't."""
    offsets = rows.to(tl.int64)[:, None] * pitch + keys[None, :]
    return offsets, (rows[:, None] < size) & (keys[None, :] < pitch)


@triton.jit
def biased_scores(
    q: tl.tensor,
    k: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    size: tl.tensor,
    pitch: tl.tensor,
    scale: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`table` starts at the head's biases, and `ids` at the graph's aligned pairs."""
    offsets, inside = pair_tile(rows, keys, size, pitch)
    bias = tl.load(table + tl.load(ids + offsets, inside, 0).to(tl.int32))
    scores = dot(q, tl.trans(k), None, PRECISION) * scale + bias
    return tl.where(keys[None, :] < size, scores, float("-inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    return (x ^ (x >> 15)) * 0x735A2D97


@triton.jit
def _counter(n: tl.tensor) -> tl.tensor:
    return n.to(tl.uint32) * 0x9E3779B9


@triton.jit
def keeps(
    seed: tl.tensor, tokens: tl.tensor, head: tl.tensor, keys: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """[tokens, keys]: the mask of reference/dropout.py, at two multiplications a draw."""
    bits = tl.load(seed)
    low, high = bits.to(tl.uint32), (bits >> 32).to(tl.uint32)
    streams = _mix(_mix(low + _counter(tokens)) ^ _mix(high + _counter(head)))
    return (_mix(streams[:, None] + _counter(keys)[None, :]) >> 1).to(tl.int32) >= threshold
