"""Batches of equal cost instead of equal count."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from .graphs import check_node_count, to_integers

# Attempted swaps per graph, under Lightning. About a third succeed, and each moves two graphs.
_SWAPS = 6


class BudgetBatchSampler(Sampler[list[int]]):
    """A `DataLoader`'s `batch_sampler` whose batches stay within a budget of tokens or pairs.

    A graph costs `nodes + 1` tokens, and the square of that in pairs. Over all ranks, every graph
    comes exactly once an epoch. Each rank gets the same number of batches, and at each step about
    the same cost. `rank` and `world_size` default to those of the process group.
    """

    def __init__(
        self,
        num_nodes: Sequence[int],
        *,
        max_tokens: int | None = None,
        max_pairs: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        grouped = dist.is_available() and dist.is_initialized()
        self._rank = (dist.get_rank() if grouped else 0) if rank is None else rank
        self._ranks = (
            (dist.get_world_size() if grouped else 1) if world_size is None else world_size
        )
        if not 0 <= self._rank < self._ranks:
            raise ValueError(f"rank = {self._rank} is not below world_size = {self._ranks}")
        if max_tokens is None and max_pairs is None:
            raise ValueError("give max_tokens, max_pairs or both")
        self._budget = [float("inf") if x is None else x for x in (max_tokens, max_pairs)]
        self._tokens: list[int] = []
        for position, count in enumerate(num_nodes):
            nodes = to_integers(count, position, "num_nodes").item()
            check_node_count(nodes, position, nodes)
            if nodes + 1 > self._budget[0] or (nodes + 1) ** 2 > self._budget[1]:
                raise ValueError(
                    f"graph {position}: its {nodes} nodes alone exceed max_tokens = {max_tokens} "
                    f"or max_pairs = {max_pairs}"
                )
            self._tokens.append(nodes + 1)
        self._shuffle, self._seed = shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Draws this epoch's batches. Call it before each epoch, on every rank."""
        self._batches = self._draw(epoch)[self._rank :: self._ranks]

    @property
    def sampler(self) -> SimpleNamespace:
        """Lightning announces an epoch with `batch_sampler.sampler.set_epoch`."""
        return SimpleNamespace(set_epoch=self._set_epoch_of_equal_length)

    def _set_epoch_of_equal_length(self, epoch: int) -> None:
        """Reshuffles without changing the number of batches, which Lightning counts only once.

        The first epoch's batches swap graphs at random, wherever both stay within the budget.
        """
        batches = self._draw(0)
        if self._shuffle and epoch:
            places = [(b, i) for b, batch in enumerate(batches) for i in range(len(batch))]
            sizes = [[self._tokens[graph] for graph in batch] for batch in batches]
            tokens = [self._budget[0] - sum(row) for row in sizes]  # what is left of the budget
            pairs = [self._budget[1] - sum(n * n for n in row) for row in sizes]
            generator = np.random.default_rng([self._seed, epoch])
            for first, second in generator.integers(len(places), size=(_SWAPS * len(places), 2)):
                (a, i), (b, j) = places[first], places[second]
                m, n = self._tokens[batches[a][i]], self._tokens[batches[b][j]]
                if -tokens[b] <= n - m <= tokens[a] and -pairs[b] <= n * n - m * m <= pairs[a]:
                    batches[a][i], batches[b][j] = batches[b][j], batches[a][i]
                    for batch, sign in ((a, 1), (b, -1)):
                        tokens[batch] -= sign * (n - m)
                        pairs[batch] -= sign * (n * n - m * m)
        self._batches = batches[self._rank :: self._ranks]

    def _draw(self, epoch: int) -> list[list[int]]:
        order = np.arange(len(self._tokens))
        if self._shuffle:
            np.random.default_rng([self._seed, epoch]).shuffle(order)
        batches = self._deal(order.tolist())
        self._fill_last_step(batches)
        return batches

    def _deal(self, order: list[int]) -> list[list[int]]:
        """All ranks' batches, step after step. Each graph goes to its step's lightest batch."""
        batches: list[list[int]] = []
        most_tokens, most_pairs = self._budget
        # Per rank: the share of the budget that is used, tokens and pairs.
        loads = [(1.0, most_tokens, most_pairs)]
        for graph in order:
            size = self._tokens[graph]
            rank = loads.index(min(loads))
            if (
                not batches
                or loads[rank][1] + size > most_tokens
                or loads[rank][2] + size**2 > most_pairs
            ):
                batches += [[] for _ in range(self._ranks)]
                loads, rank = [(0.0, 0, 0)] * self._ranks, 0
            tokens, pairs = loads[rank][1] + size, loads[rank][2] + size**2
            loads[rank] = max(tokens / most_tokens, pairs / most_pairs), tokens, pairs
            batches[rank - self._ranks].append(graph)
        return batches

    def _fill_last_step(self, batches: list[list[int]]) -> None:
        """Moves a graph into each empty batch, or the other ranks would wait for its gradients."""
        for empty in [batch for batch in batches if not batch]:
            donor = max(batches, key=len)
            if len(donor) < 2:
                raise ValueError(
                    f"{len(self._tokens)} graphs cannot fill the same number of batches on "
                    f"{self._ranks} ranks; raise the budget or use fewer ranks"
                )
            empty.append(donor.pop())

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, self._batches)

    def __len__(self) -> int:
        return len(self._batches)
