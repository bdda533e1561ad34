"""Batches of fixed shapes, for CUDA graphs and compilers."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..batch import GraphBatch
from ..config import GraphormerConfig
from ..dialects import BUILT_IN_EDGE_ROWS
from ..limits import CapacityLimits
from .collation import collate
from .graphs import Array, each_graph
from .spares import distinct_token_pairs, shortfall

# Every batch has the VNode's relation, and that of a node with itself.
_FIXED_RELATIONS = 2
_BUILT_IN_TYPES = len(BUILT_IN_EDGE_ROWS)
_TRIAL_BATCHES = 200


@dataclasses.dataclass(frozen=True)
class Capacity(CapacityLimits):
    """The most that a batch may hold. `collate(..., capacity=)` pads a batch to exactly this."""

    @classmethod
    def fit(cls, graphs: Iterable[Any], config: GraphormerConfig, batch_size: int) -> "Capacity":
        """A capacity that holds any `batch_size` of these graphs, even the largest together.

        It collates every graph once.
        """
        nodes, relations = [], []
        seen = _DistinctRelations()
        for batch in _batches(graphs, config, batch_size):
            nodes.append(batch.sizes.numpy() - 1)
            relations.append(_relations_per_graph(batch))
            seen.add(batch)
        if not nodes:
            raise ValueError("there must be at least one graph")
        largest = np.sort(np.concatenate(nodes))[-batch_size:]
        most_relations = np.sort(np.concatenate(relations))[-batch_size:].sum() + _FIXED_RELATIONS
        return cls(
            graphs=batch_size,
            nodes=largest.sum(),
            largest=largest[-1],
            pairs=distinct_token_pairs(largest) + largest.sum() + batch_size,
            relations=min(most_relations, len(seen.relations)),
            edge_types=len(seen.edge_types),
            edge_columns=seen.edge_columns,
        )

    @classmethod
    def ladder(
        cls, graphs: Sequence[Any], config: GraphormerConfig, batch_size: int, steps: int = 4
    ) -> list["Capacity"]:
        """Up to `steps` growing capacities, of which `collate` takes the first that fits.

        The last is that of `fit`. The others are sized for shuffled batches, which are far smaller.
        """
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}")
        last = cls.fit(graphs, config, batch_size)
        config = _for_any_features(config)
        generator, count = np.random.default_rng(0), min(batch_size, len(graphs))
        trials = []
        for _ in range(_TRIAL_BATCHES * (steps > 1)):
            chosen = generator.choice(len(graphs), count, replace=False).tolist()
            batch = collate([graphs[index] for index in chosen], config)
            counts = batch.sizes.numpy() - 1
            trials.append(
                (counts.sum(), counts.max(), distinct_token_pairs(counts), batch.num_relations)
            )
        trials.sort()
        found = []
        for step in range(1, steps):
            # Large batches are rare but vary most, so the quantiles are closer at the top.
            share = 1 - (1 - step / (steps - 1)) ** 2
            served = trials[: max(round(share * len(trials)), 1)]
            nodes, largest, between, relations = np.max(served, 0)
            sizes = nodes, largest, between + nodes + batch_size, relations
            found.append(cls(batch_size, *sizes, last.edge_types, last.edge_columns))
        return list(dict.fromkeys([*found, last]))

    shortfall = shortfall


def _for_any_features(config: GraphormerConfig) -> GraphormerConfig:
    """Measuring graphs predicts nothing, so they need not declare how they were made."""
    return dataclasses.replace(config, feature_set=None, canonical=False)


def _batches(graphs: Iterable[Any], config: GraphormerConfig, size: int) -> Iterator[GraphBatch]:
    if not hasattr(size, "__index__") or size < 1:
        raise ValueError(f"batch_size must be a positive integer, not {size!r}")
    unread, config = iter(each_graph(graphs)), _for_any_features(config)
    for first in itertools.count(0, size):
        if not (some := list(itertools.islice(unread, size))):
            return
        try:
            yield collate(some, config)
        except (TypeError, ValueError) as error:
            if not first:
                raise
            raise type(error)(f"counting from graph {first}, {error}") from error


def _relations_per_graph(batch: GraphBatch) -> Array:
    sizes = batch.sizes.numpy()
    keys = (np.arange(len(sizes)) * batch.num_relations).repeat(sizes**2)
    keys += batch.relation_ids.numpy()
    keys.sort()
    return np.bincount(keys[np.diff(keys, prepend=-1) != 0] // batch.num_relations)


class _DistinctRelations:
    """Collects the distinct edge types and relations of many batches, whose ids are unrelated."""

    def __init__(self) -> None:
        self.edge_types: dict[Any, int] = {number: number for number in range(_BUILT_IN_TYPES)}
        self.relations: set[bytes] = set()
        self.edge_columns = 1

    def add(self, batch: GraphBatch) -> None:
        own, known = batch.edge_rows[_BUILT_IN_TYPES:].tolist(), self.edge_types
        if own:
            self.edge_columns = len(own[0])
        numbers = [*range(_BUILT_IN_TYPES), *(known.setdefault(tuple(x), len(known)) for x in own)]
        paths = np.array(numbers)[batch.relation_edges.numpy()]
        rows = np.column_stack([batch.relation_distance.numpy(), paths]).astype(np.int32)
        self.relations.update(rows.view(f"V{rows[0].nbytes}").ravel().tolist())
