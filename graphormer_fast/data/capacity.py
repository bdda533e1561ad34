"""Batches of fixed shapes, for CUDA graphs and compilers."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..batch import GraphBatch
from ..config import GraphormerConfig
from .graphs import Array, each_graph

# The VNode's and a node's with itself, which every table has.
_FIXED_RELATIONS = 2
_BUILT_IN_TYPES = 2
_TRIAL_BATCHES = 200


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The most that a batch may hold. `collate(..., capacity=)` fills it up to exactly this."""

    graphs: int
    nodes: int
    largest: int
    """The nodes of one graph."""
    pairs: int
    """Each spare token has one pair, which counts here."""
    relations: int
    edge_types: int
    """Distinct rows of `edge_feat`, and two that are built in."""
    edge_columns: int

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not hasattr(value, "__index__") or value < 1:
                raise ValueError(f"a capacity's {name} must be a positive integer, not {value!r}")
            object.__setattr__(self, name, operator.index(value))

    @classmethod
    def fit(cls, graphs: Iterable[Any], config: GraphormerConfig, batch_size: int) -> "Capacity":
        """Holds any `batch_size` of these graphs, even the largest together. Collates all once."""
        nodes, relations = [], []
        census = _Census()
        for batch in _batches(graphs, config, batch_size):
            nodes.append(batch.sizes.numpy() - 1)
            relations.append(_relations_per_graph(batch))
            census.add(batch)
        if not nodes:
            raise ValueError("there must be at least one graph")
        largest = np.sort(np.concatenate(nodes))[-batch_size:]
        most_relations = np.sort(np.concatenate(relations))[-batch_size:].sum() + _FIXED_RELATIONS
        return cls(
            graphs=batch_size,
            nodes=largest.sum(),
            largest=largest[-1],
            pairs=_between_tokens(largest) + largest.sum() + batch_size,
            relations=min(most_relations, len(census.relations)),
            edge_types=len(census.edge_types),
            edge_columns=census.edge_columns,
        )

    @classmethod
    def ladder(
        cls, graphs: Sequence[Any], config: GraphormerConfig, batch_size: int, steps: int = 4
    ) -> list["Capacity"]:
        """Up to `steps` growing capacities, of which `collate` takes the first that fits.

        The last is `fit`'s. The others suit shuffled batches, which are far smaller than that.
        """
        from .collation import collate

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
                (counts.sum(), counts.max(), _between_tokens(counts), batch.num_relations)
            )
        trials.sort()
        found = []
        for step in range(1, steps):
            # Closer together towards the top, where the batches' sizes thin out.
            share = 1 - (1 - step / (steps - 1)) ** 2
            served = trials[: max(round(share * len(trials)), 1)]
            nodes, largest, between, relations = np.max(served, 0)
            sizes = nodes, largest, between + nodes + batch_size, relations
            found.append(cls(batch_size, *sizes, last.edge_types, last.edge_columns))
        return list(dict.fromkeys([*found, last]))

    def shortfall(self, batch: GraphBatch) -> str:
        """Why a batch does not fit, or nothing if it does."""
        nodes = batch.sizes.numpy() - 1
        if nodes.max() > self.largest:
            return (
                f"graph {nodes.argmax()}: it has {nodes.max()} nodes, but the capacity's largest "
                f"graph has {self.largest}"
            )
        types, columns = batch.edge_rows.shape
        if types > _BUILT_IN_TYPES and columns != self.edge_columns:
            return f"edge_feat has {columns} columns, but the capacity has {self.edge_columns}"
        needs = {
            "graphs": batch.num_graphs,
            "nodes": batch.num_nodes,
            "pairs": _between_tokens(nodes) + self.nodes + self.graphs,
            "relations": batch.num_relations,
            "edge_types": types,
        }
        for name, need in needs.items():
            if need > (most := getattr(self, name)):
                return f"the batch needs {name} = {need}, but the capacity has {most}"
        return ""


def _between_tokens(nodes: Array) -> int:
    """The pairs of two different tokens. All others are one for each token, spare or not."""
    return int(nodes @ (nodes + 1))


def _for_any_features(config: GraphormerConfig) -> GraphormerConfig:
    """Measuring graphs predicts nothing, so they need not declare how they were made."""
    return dataclasses.replace(config, feature_set=None, canonical=False)


def _batches(graphs: Iterable[Any], config: GraphormerConfig, size: int) -> Iterator[GraphBatch]:
    from .collation import collate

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


class _Census:
    """The distinct edge types and relations of many batches, each of which numbers its own."""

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
