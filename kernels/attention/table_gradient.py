"""Sums the scores' gradients over layers and by relation, in a fixed order and without atomics.

Attention writes them as [heads, pairs], since a program owns one head. `sum_layers` transposes them
to [pairs, heads], so that the gather by relation reads whole 32-byte sectors of memory. That gather
is a segmented sum: after a sort, the pairs of each relation form one segment.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import cast, loop_bound
from ..launching import cache_launches
from .tiles import load_tile

# Pairs per program. Windows are multiples of it, so each head's scores start on a sector.
BLOCK = 128
_MAX_LANES = 32  # columns per program
_ROWS_PER_STEP = 32
_OPTIONS = {"enable_fp_fusion": True}  # unless told, Triton 3.9 warns that its default will change


@cache_launches
@triton.jit(do_not_specialize=["layers", "last_tile", "window_start", "count"])
def sum_layers(
    d_pairs: tl.tensor,
    layers: tl.int32,
    tiles: tl.tensor,
    last_tile: tl.int32,
    window_start: tl.int64,
    rows: tl.tensor,
    count: tl.int32,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums [layers, heads, programs * BLOCK] into [count, heads], with zeros for unused pairs."""
    window = tl.num_programs(0).to(tl.int64) * BLOCK
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    heads = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    d_pairs += heads * window + places
    total = tl.zeros([BLOCK, LANES], tl.float32)
    for _layer in range(loop_bound(layers)):
        # A mask on the pairs would prevent vector loads, so unwritten values are discarded below.
        total += tl.load(d_pairs, heads < HEADS, 0.0).to(tl.float32)
        d_pairs += HEADS * window
    used = load_tile(tiles, last_tile)[3]
    total = cast(tl.where(window_start + places < used, total, 0.0), rows.dtype.element_ty)
    tl.store(rows + places.to(tl.int64) * HEADS + heads, total, (places < count) & (heads < HEADS))


@triton.jit
def _load_ids(ordered: tl.tensor, places: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Loads sorted ids, and -1 outside the array. uint16 ids were sorted as int16."""
    inside = (places >= 0) & (places < count)
    ids = tl.load(ordered + places, inside, 0).to(tl.int64)
    if ordered.dtype.element_ty == tl.int16:
        ids = ids & 0xFFFF
    return tl.where(inside, ids, -1)


@cache_launches
@triton.jit(do_not_specialize=["count", "relations"])
def sum_blocks(
    rows: tl.tensor,
    ordered: tl.tensor,
    order: tl.tensor,
    count: tl.int32,
    segments: tl.tensor,
    relations: tl.int32,
    sums: tl.tensor,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one block of sorted ids: records where segments begin and end, and sums the block's rows
    if it lies within one segment."""
    block = tl.program_id(0)
    places = block * BLOCK + tl.arange(0, BLOCK)
    ids = _load_ids(ordered, places, count)
    noted = (ids >= 0) & (ids < tl.where(tl.program_id(1) == 0, relations, 0))
    tl.store(segments + 2 * ids, places, noted & (ids != _load_ids(ordered, places - 1, count)))
    tl.store(
        segments + 2 * ids + 1, places + 1, noted & (ids != _load_ids(ordered, places + 1, count))
    )
    if tl.min(ids) == tl.max(ids):
        columns = tl.program_id(1) * LANES + tl.arange(0, LANES)
        sources = tl.load(order + places, places < count, 0)[:, None] * COLUMNS + columns[None, :]
        values = tl.load(rows + sources, columns[None, :] < COLUMNS, 0.0).to(tl.float32)
        sums += block.to(tl.int64) * COLUMNS
        tl.store(sums + columns, tl.sum(values, 0), columns < COLUMNS)


@cache_launches
@triton.jit
def sum_segments(
    rows: tl.tensor,
    order: tl.tensor,
    segments: tl.tensor,
    sums: tl.tensor,
    into: tl.tensor,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """For one relation: adds up the sums of its segment's whole blocks, and its remaining rows."""
    relation = tl.program_id(0).to(tl.int64)
    begin, end = tl.load(segments + 2 * relation), tl.load(segments + 2 * relation + 1)
    if begin == end:
        return
    columns = tl.program_id(1) * LANES + tl.arange(0, LANES)
    wanted = columns[None, :] < COLUMNS
    first_block = (begin + (BLOCK - 1)) // BLOCK
    blocks = tl.maximum(end // BLOCK - first_block, 0)
    total = tl.zeros([STEP, LANES], tl.float32)
    for first in range(0, loop_bound(blocks), STEP):
        taken = first + tl.arange(0, STEP)[:, None]
        sources = (first_block + taken).to(tl.int64) * COLUMNS + columns[None, :]
        total += tl.load(sums + sources, (taken < blocks) & wanted, 0.0)
    for first in range(0, loop_bound(end - begin - blocks * BLOCK), STEP):
        places = begin + first + tl.arange(0, STEP)[:, None]
        places = tl.where(places < first_block * BLOCK, places, places + blocks * BLOCK)
        sources = tl.load(order + places, places < end, 0) * COLUMNS + columns[None, :]
        total += tl.load(rows + sources, (places < end) & wanted, 0.0).to(tl.float32)
    row = into + relation * COLUMNS + columns
    tl.store(row, tl.load(row, columns < COLUMNS, 0.0) + tl.sum(total, 0), columns < COLUMNS)


def _lanes(columns: int) -> tuple[int, int]:
    """The columns per program, and the number of programs that cover all columns."""
    lanes = min(1 << (columns - 1).bit_length(), _MAX_LANES)
    return lanes, -(-columns // lanes)


def rows_of_pairs(
    d_pairs: Tensor, layers: int, tiles: Tensor, start: int, count: int, dtype: torch.dtype
) -> Tensor:
    """[count, heads]: the sum over the first `layers` of `d_pairs`, which is
    [layers, heads, window] for the pairs from `start` on."""
    _, heads, window = d_pairs.shape
    lanes, groups = _lanes(heads)
    rows = d_pairs.new_empty((count, heads), dtype=dtype)
    sum_layers[window // BLOCK, groups](
        d_pairs, layers, tiles, len(tiles) - 1, start, rows, count, heads, lanes, BLOCK, **_OPTIONS
    )
    return rows


def add_rows(rows: Tensor, ids: Tensor, into: Tensor) -> None:
    """A deterministic `into.index_add_(0, ids, rows)`, for contiguous tensors and an fp32 `into`.

    No shape depends on a value, so it never synchronizes with the device.
    """
    count, columns = rows.shape
    if not count:
        return
    lanes, groups = _lanes(columns)
    # Only the grouping matters, not the order, and torch cannot sort uint16 on every device.
    ordered, order = (ids.view(torch.int16) if ids.dtype == torch.uint16 else ids).sort(stable=True)
    segments = ids.new_zeros((len(into), 2), dtype=torch.int32)
    sums = into.new_empty((-(-count // BLOCK), columns))
    sum_blocks[len(sums), groups](
        rows, ordered, order, count, segments, len(into), sums, columns, lanes, BLOCK, **_OPTIONS
    )
    sum_segments[len(into), groups](
        rows, order, segments, sums, into, columns, lanes, BLOCK, _ROWS_PER_STEP, **_OPTIONS
    )
