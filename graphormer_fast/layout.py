"""Which tokens attend to which. This is all that the attention kernels know of a batch."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Query rows per Triton program. With 64, Triton would use Hopper's `wgmma` on operands in
# registers, which the assemblers that it bundles before 3.9 are reported to miscompile.
TILE = 32

# The columns of the plan, which has a row per tile: the graph's first token and its size, the
# tile's first row within the graph, that row's first pair, and the stride between two rows' pairs.
TOKEN, SIZE, START, PAIR, PITCH = range(5)
FIELDS = 5


def as_list(sizes: Tensor) -> list[int]:
    """`sizes.tolist()`, which older versions of torch refuse within `torch.func.grad`."""
    if torch._C._are_functorch_transforms_active():
        return [int(size) for size in sizes.cpu()]
    return sizes.tolist()


def max_tiles(graphs: int, tokens: int) -> int:
    """An upper bound on the tiles: each graph, and all spare tokens, may end in a partial tile."""
    return graphs + 1 + tokens // TILE


def plan_tiles(sizes: NDArray[np.int64], spare: int = 0, count: int = 0) -> NDArray[np.int64]:
    """Cuts graphs into tiles of TILE rows: [tiles + 1, FIELDS], padded to `count` with empty tiles.

    The plan depends on the graphs' sizes alone, so it serves every dtype, head dim and device. Its
    last row is always empty, and that row's PAIR is the number of pairs in use. Each of the `spare`
    tokens after the graphs attends only to itself. They share tiles with a PITCH of 0.
    """
    graphs = len(sizes)
    tiles = np.zeros((graphs + 1, FIELDS), np.int64)
    tiles[:-1, SIZE] = tiles[:-1, PITCH] = sizes
    np.add.accumulate(sizes, out=tiles[1:, TOKEN])
    np.add.accumulate(sizes * sizes, out=tiles[1:, PAIR])
    further = np.maximum(tiles[:, SIZE] - 1, 0) // TILE
    if further.any():
        places = np.arange(graphs + 1) + further.cumsum() - further
        tiles = tiles.repeat(further + 1, axis=0)
        tiles[:, START] = (np.arange(len(tiles)) - places.repeat(further + 1)) * TILE
        tiles[:, PAIR] += tiles[:, START] * tiles[:, PITCH]
    if not spare and not count:
        return tiles
    rest = tiles[-1:].repeat(max(count + 1 - (len(tiles) - 1), -(-spare // TILE) + 1), axis=0)
    before = np.minimum(np.arange(len(rest)) * TILE, spare)
    rest[:, TOKEN] += before
    rest[:, PAIR] += before
    rest[:, SIZE] = np.minimum(spare - before, TILE)
    return np.concatenate([tiles[:-1], rest])


class PairLayout(NamedTuple):
    """Graphs packed end to end. Their pairs follow graph after graph, each in row-major order.

    Under a capacity, spare tokens follow the graphs, each as a graph of its own. Unused pairs
    follow theirs.
    """

    sizes: Tensor
    """[graphs]: tokens per graph, on the CPU. Under a capacity it is [tokens], ends in ones and
    then zeros, and moves to the device with the batch. No GPU kernel reads it."""
    ids: Tensor
    """[pairs], uint16 or int32: each pair's row in the table."""
    distinct: bool
    """Whether no two pairs share an id."""
    tiles: Tensor
    """[tiles + 1, FIELDS]: the sizes in the form that GPU kernels read. See `plan_tiles`."""
    padded: Tensor
    """[graphs, tokens of the largest graph, 0]. It is empty: its shape carries those two numbers,
    so that torch.compile can treat them as dynamic sizes."""

    @staticmethod
    def of(sizes: Tensor, ids: Tensor, distinct: bool = False) -> "PairLayout":
        """Plans the tiles on the CPU, and copies them to the device of `ids` without
        synchronizing."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(PairLayout.of)(sizes, ids, distinct)
        counts = np.array(as_list(sizes), np.int64)
        if counts.min(initial=0) < 0 or counts @ counts != ids.shape[0]:
            raise ValueError("the graphs' sizes do not match relation_ids")
        tiles = torch.from_numpy(plan_tiles(counts))
        if not ids.is_cpu:
            # A copy from pageable memory would synchronize.
            pinned = ids.is_cuda and type(ids) is Tensor
            if pinned and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a CUDA graph would replay these graphs' sizes for every batch; collate with "
                    "a capacity outside the capture"
                )
            tiles = (tiles.pin_memory() if pinned else tiles).to(ids.device, non_blocking=pinned)
        padded = tiles.new_empty((len(counts), counts.max(initial=0), 0))
        return PairLayout(sizes, ids, distinct, tiles, padded)

    def with_spares(self, graphs: int, tokens: int, pairs: int, largest: int) -> "PairLayout":
        """Pads a layout on the CPU, so that all of its shapes depend on these four numbers alone.

        A spare graph has one token. The ids of spare pairs are zero.
        """
        counts, given = self.sizes.numpy(), self.ids.numpy()
        used = int(counts.sum()) + graphs - len(counts)
        sizes = np.zeros(tokens, np.int64)
        sizes[: graphs + tokens - used] = 1
        sizes[: len(counts)] = counts
        ids = np.zeros(pairs, given.dtype)
        ids[: len(given)] = given
        tiles = plan_tiles(sizes[:graphs], tokens - used, max_tiles(graphs, tokens))
        padded = self.padded.new_empty((graphs, largest, 0))
        tensor = torch.from_numpy
        return PairLayout(tensor(sizes), tensor(ids), False, tensor(tiles), padded)

    def with_ids(self, ids: Tensor, distinct: bool = False) -> "PairLayout":
        """The same graphs with other relation ids, [pairs]."""
        if ids.shape != self.ids.shape:
            raise ValueError(
                f"relation_ids must be [pairs] = {list(self.ids.shape)}, not {list(ids.shape)}"
            )
        return PairLayout(self.sizes, ids, distinct, self.tiles, self.padded)

    def per_pair(self) -> "PairLayout":
        """The same graphs, for a table that has a row for each pair."""
        ids = torch.arange(self.ids.shape[0], dtype=torch.int32, device=self.ids.device)
        return self.with_ids(ids, distinct=True)

    def pair_tokens(self) -> Tensor:
        """[2, pairs]: each pair's query and key. Unused pairs name the last token twice."""
        tiles = self.tiles
        pairs = torch.arange(self.ids.shape[0], device=tiles.device)
        tile = torch.searchsorted(tiles[:, PAIR].contiguous(), pairs, right=True) - 1
        token, _, start, first_pair, pitch = (column[tile] for column in tiles.unbind(1))
        place, spare = pairs - first_pair, pitch == 0
        pitch = pitch.clamp(min=1)
        found = torch.stack([start + place // pitch, torch.where(spare, place, place % pitch)])
        return torch.minimum(token + found, tiles[-1, TOKEN] - 1)

    def graph_spans(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each graph's first token, size and first pair: three [graphs] tensors on the device."""
        opened = (self.tiles[:, START] == 0).cumsum(0)
        graphs = torch.arange(self.padded.shape[0], device=opened.device)
        first = self.tiles[torch.searchsorted(opened, graphs, right=True)]
        return first[:, TOKEN], first[:, SIZE], first[:, PAIR]
