"""Sums the scores' gradients by relation, in a fixed order and without atomics.

A chunk's pairs are sorted by relation once per batch. A relation's run of pairs is cut into
pieces; one kernel sums each piece, and a second each run's pieces.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .blocks import loop_bound

_MOST_HEADS = 32  # per program
_PIECES_PER_STEP = 32


@dataclass(frozen=True)
class Segments:
    """The counts are upper bounds known on the host; the spare pieces and runs are empty."""

    order: Tensor
    """[pairs]: the chunk's pairs, sorted by relation."""
    piece_starts: Tensor
    """[pieces + 1], into `order`."""
    run_starts: Tensor
    """[runs + 1], into the pieces."""
    run_relations: Tensor
    """[runs]"""


def find_segments(ids: Tensor, relations: int) -> Segments:
    """No shape here depends on a value, so the host never waits for the device."""
    pairs = len(ids)
    ordered, order = ids.int().sort(stable=True)
    opens_run = ordered.diff(prepend=ordered[:1] - 1) != 0
    opens_piece = opens_run | (torch.arange(pairs, device=ids.device) % tiles.PIECE_PAIRS == 0)
    runs = min(relations, pairs)

    def starts(opens: Tensor, count: int) -> Tensor:
        return torch.searchsorted(opens.cumsum(0), torch.arange(1, count + 2, device=ids.device))

    piece_starts = starts(opens_piece, runs + pairs // tiles.PIECE_PAIRS)
    run_pairs = starts(opens_run, runs)
    return Segments(
        order.int(),
        piece_starts.int(),
        torch.searchsorted(piece_starts, run_pairs, out_int32=True),
        ordered[run_pairs[:-1].clamp(max=pairs - 1)],
    )


@triton.jit(do_not_specialize=["chunk_size"])
def sum_pieces(
    d_pairs: tl.tensor,
    chunk_size: tl.int64,
    order: tl.tensor,
    piece_starts: tl.tensor,
    sums: tl.tensor,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    piece = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * LANES + tl.arange(0, LANES)
    places = tl.load(piece_starts + piece) + tl.arange(0, PIECE)
    inside = places < tl.load(piece_starts + piece + 1)
    pairs = tl.load(order + places, inside, 0)
    offsets = heads.to(tl.int64)[:, None] * chunk_size + pairs[None, :]
    values = tl.load(d_pairs + offsets, (heads[:, None] < HEADS) & inside[None, :], 0.0)
    tl.store(sums + piece * HEADS + heads, tl.sum(values.to(tl.float32), 1), heads < HEADS)


@triton.jit
def sum_runs(
    sums: tl.tensor,
    run_starts: tl.tensor,
    run_relations: tl.tensor,
    d_table: tl.tensor,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    run = tl.program_id(0)
    heads = tl.program_id(1) * LANES + tl.arange(0, LANES)
    begin, end = tl.load(run_starts + run), tl.load(run_starts + run + 1)
    total = tl.zeros([STEP, LANES], tl.float32)
    for first in range(0, loop_bound(end - begin), STEP):
        pieces = (begin + first + tl.arange(0, STEP)).to(tl.int64)[:, None]
        inside = (pieces < end) & (heads[None, :] < HEADS)
        total += tl.load(sums + pieces * HEADS + heads[None, :], inside, 0.0)
    row = d_table + tl.load(run_relations + run).to(tl.int64) * HEADS + heads
    if begin < end:  # spare runs all name the last relation, which they do not own
        tl.store(row, tl.load(row, heads < HEADS, 0.0) + tl.sum(total, 0), heads < HEADS)


def add_by_relation(d_pairs: Tensor, segments: Segments, d_table: Tensor) -> None:
    """d_table[relation, head] += the sum of d_pairs[head, pair] over the relation's pairs."""
    heads, chunk_size = d_pairs.shape
    lanes = min(triton.next_power_of_2(heads), _MOST_HEADS)
    groups = triton.cdiv(heads, lanes)
    sums = d_table.new_empty((len(segments.piece_starts) - 1, heads))
    sum_pieces[len(sums), groups](
        d_pairs,
        chunk_size,
        segments.order,
        segments.piece_starts,
        sums,
        heads,
        lanes,
        tiles.PIECE_PAIRS,
    )
    sum_runs[len(segments.run_relations), groups](
        sums, segments.run_starts, segments.run_relations, d_table, heads, lanes, _PIECES_PER_STEP
    )
