"""What the launches need to know of a batch. Built once per batch, from its sizes on the host."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .blocks import ITEM_FIELDS, load_item, loop_bound, pair_tile
from .table_gradient import Segments, find_segments


class Launch(NamedTuple):
    """Consecutive work items with one tile size."""

    first: int
    items: int
    tile: int
    whole: bool
    """Each item is a whole graph."""


class Chunk(NamedTuple):
    """Consecutive work items, and their range of aligned pairs."""

    launches: list[Launch]
    start: int
    size: int


@triton.jit(do_not_specialize=["relations"])
def align_ids(
    ids: tl.tensor,
    aligned: tl.tensor,
    items: tl.tensor,
    relations: tl.int64,
    valid: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Copies a tile of rows to the aligned pitch. Padding repeats the row's last id.

    An id outside the table becomes 0 and clears `valid`.
    """
    _, size, pitch, pair, start = load_item(items, tl.program_id(0))
    ids += tl.load(items + tl.program_id(0).to(tl.int64) * ITEM_FIELDS + 4)
    rows = start + tl.arange(0, TILE)
    for first_key in range(0, loop_bound(size), TILE):
        keys = first_key + tl.arange(0, TILE)
        offsets, inside = pair_tile(rows, keys, size, pitch)
        sources = rows.to(tl.int64)[:, None] * size + tl.minimum(keys, size - 1)[None, :]
        found = tl.load(ids + sources, inside, 0).to(tl.int32)
        wrong = (found < 0) | (found >= relations)
        tl.store(aligned + pair + offsets, tl.where(wrong, 0, found), inside)
        tl.store(valid, 0, tl.max(wrong.to(tl.int32)) > 0)


class Plan:
    items: Tensor
    """[items, 5]: the graph's first token and size, the tile's first row, and where the graph
    starts in the aligned ids and in the batch's. Sorted by tile size."""
    ids: Tensor
    """The relation ids, with every row padded to a multiple of 16."""

    def __init__(self, ids: Tensor, host_sizes: Tensor, relations: int, largest: int) -> None:
        sizes = host_sizes.numpy()
        first_token, first_pair = np.cumsum(sizes) - sizes, np.cumsum(sizes**2) - sizes**2
        step = tiles.SMALLEST_TILE
        self._tiles = [step << i for i in range((largest // step).bit_length())]
        bucket = np.searchsorted(self._tiles, sizes)
        order = np.argsort(bucket, kind="stable")
        pitch = -(-sizes // step) * step
        area = (sizes * pitch)[order]
        counts = -(-sizes[order] // largest)

        graph = order.repeat(counts)
        row = (np.arange(len(graph)) - (np.cumsum(counts) - counts).repeat(counts)) * largest
        aligned = (np.cumsum(area) - area).repeat(counts)
        items = torch.from_numpy(
            np.stack([first_token[graph], sizes[graph], row, aligned, first_pair[graph]], axis=1)
        )
        self._buckets = np.searchsorted(bucket[graph], range(len(self._tiles) + 2)).tolist()
        self._starts = np.append(aligned + row * pitch[graph], area.sum())
        self._relations = relations
        self.launches = list(self._launches(0, len(graph)))

        self.items = items.pin_memory().to(ids.device, non_blocking=True) if ids.is_cuda else items
        self.ids = ids.new_empty(int(area.sum()))
        valid = torch.ones((), dtype=torch.int32, device=ids.device)
        align_ids[(len(graph),)](ids.contiguous(), self.ids, self.items, relations, valid, largest)
        torch._assert_async(valid, f"relation_ids reach outside the table's {relations} rows")

    def _launches(self, begin: int, end: int) -> Iterator[Launch]:
        for bucket, tile in enumerate([*self._tiles, self._tiles[-1]]):
            first, last = max(begin, self._buckets[bucket]), min(end, self._buckets[bucket + 1])
            if first < last:
                yield Launch(first, last - first, tile, bucket < len(self._tiles))

    @functools.cached_property
    def chunks(self) -> list[Chunk]:
        chunks, begin, starts = [], 0, self._starts
        while begin < len(starts) - 1:
            fitting = int(np.searchsorted(starts, starts[begin] + tiles.CHUNK_PAIRS, "right")) - 1
            end = max(fitting, begin + 1)
            start, size = int(starts[begin]), int(starts[end] - starts[begin])
            chunks.append(Chunk(list(self._launches(begin, end)), start, size))
            begin = end
        return chunks

    def chunk_ids(self, chunk: Chunk) -> Tensor:
        return self.ids[chunk.start : chunk.start + chunk.size]

    @functools.cached_property
    def segments(self) -> list[Segments]:
        """One per chunk."""
        return [find_segments(self.chunk_ids(chunk), self._relations) for chunk in self.chunks]


# By storage, since autograd and checkpointing hand the same ids back as new tensor objects.
_plans: weakref.WeakKeyDictionary[Any, tuple[Any, Plan]] = weakref.WeakKeyDictionary()


def plan_for(q: Tensor, table: Tensor, ids: Tensor, sizes: Tensor) -> Plan:
    """All layers, in both passes, share one plan. It lives as long as the ids."""
    largest = tiles.largest_tile(q.dtype, q.shape[2])
    counts = sizes.numpy()
    version = None if ids.is_inference() else ids._version
    key = (ids.data_ptr(), ids.shape, version, counts.tobytes(), len(q), len(table), largest)
    known_key, plan = _plans.get(ids.untyped_storage(), (None, None))
    if plan is None or known_key != key:
        fits = ((counts >= 0) & (counts <= len(q))).all() and counts.sum() == len(q)
        if not fits or ids.shape != ((counts**2).sum(),) or not len(table):
            raise ValueError("the graphs' sizes do not match q, the table and relation_ids")
        plan = Plan(ids, sizes, len(table), largest)
        _plans[ids.untyped_storage()] = key, plan
    return plan
