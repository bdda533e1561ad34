"""The graphs to measure on."""

import dataclasses
import itertools
import random
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import graphormer_fast as gf

from ...config import GraphormerConfig
from ...data.synthetic import random_molecule
from ...molecules.io.files import MoleculeFile

Graph = dict[str, Any]

SWEEP_SIZES = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
# A sweep's batches shrink as its graphs grow, to stay near this many pairs.
_SWEEP_PAIRS = 1 << 20
_ROWS_PER_COLUMN = 512


@dataclass
class Workload:
    name: str
    batches: list[list[Graph]]
    nodes: int | None = None
    """In a sweep, every graph's size."""
    _ladders: dict[Any, list[gf.Capacity]] = field(default_factory=dict)

    def sizes(self) -> list[list[int]]:
        """Tokens per graph, by batch."""
        return [[graph["num_nodes"] + 1 for graph in batch] for batch in self.batches]

    def tokens(self) -> int:
        return sum(map(sum, self.sizes()))

    def pairs(self) -> int:
        return sum(size**2 for batch in self.sizes() for size in batch)

    def padded_pairs(self) -> int:
        return sum(len(batch) * max(batch) ** 2 for batch in self.sizes())

    def largest(self) -> int:
        return max(map(max, self.sizes())) - 1

    def fitted(self, config: GraphormerConfig) -> GraphormerConfig:
        """The config, changed so that it takes these graphs' features, degrees and distances."""
        first = self.batches[0][0]
        return dataclasses.replace(
            config,
            num_atoms=max(config.num_atoms, _ROWS_PER_COLUMN * first["node_feat"].shape[1]),
            num_edges=max(config.num_edges, _ROWS_PER_COLUMN * first["edge_feat"].shape[1]),
            clamp_degrees=self.largest() >= config.num_in_degree - 1,
            clamp_distances=True,
            directed_degrees=False,  # as in transformers, which the peers are compared with
        )

    def ladder(self, config: GraphormerConfig) -> list[gf.Capacity]:
        """`Capacity.ladder` for these graphs. It takes seconds, so the result is kept."""
        if config.signature not in self._ladders:
            graphs, size = list(itertools.chain(*self.batches)), len(self.batches[0])
            self._ladders[config.signature] = gf.Capacity.ladder(graphs, config, size)
        return self._ladders[config.signature]


def batched(
    name: str, shuffled: Iterable[Graph], size: int, count: int, nodes: int | None
) -> Workload:
    """`count` batches of the first graphs, or of the first with exactly so many nodes."""
    fitting = (graph for graph in shuffled if nodes in (None, graph["num_nodes"]))
    graphs = list(itertools.islice(fitting, size * count))
    if not graphs:
        raise ValueError(f"{name} has no valid graph" + f" of {nodes} nodes" * bool(nodes))
    batches = [graphs[i : i + size] for i in range(0, len(graphs), size)]
    return Workload(name + f", exactly {nodes} nodes" * bool(nodes), batches)


def from_file(
    file: MoleculeFile, batch_size: int, batches: int, nodes: int | None = None
) -> Workload:
    """Shuffled batches from a uniform sample of the file's valid molecules."""
    # A reservoir, with spares for rows that do not parse or have another size.
    room = (1000 if nodes else 2) * (batch_size * batches + 50)
    generator = random.Random(0)
    rows: list[Any] = []
    for seen, row in enumerate(file):
        if seen < room:
            rows.append(row)
        elif (slot := generator.randrange(seen + 1)) < len(rows):
            rows[slot] = row
    generator.shuffle(rows)

    def valid() -> Iterator[Graph]:
        for row in reversed(rows):
            try:
                yield row.graph()
            except ValueError as error:
                print(f"skipping {file.path.name}, line {row.line}: {error}", file=sys.stderr)

    return batched(file.path.name, valid(), batch_size, batches, nodes)


def synthetic(
    batch_size: int, batches: int, nodes: int | None = None, median: float = 23.3
) -> Workload:
    """Made-up molecules, whose sizes spread about their `median` as drug-like ones do."""
    generator = np.random.default_rng(0)
    spread = generator.lognormal(np.log(median), 0.42, (batches, batch_size))
    sizes = spread.clip(2, 444).astype(int).tolist()
    graphs = (random_molecule(nodes or n, generator) for batch in sizes for n in batch)
    return batched("synthetic molecules", graphs, batch_size, batches, nodes)


def equal_sized(nodes: int, batch_size: int) -> Workload:
    generator = np.random.default_rng(nodes)
    count = min(batch_size, max(_SWEEP_PAIRS // nodes**2, 1))
    graphs = [random_molecule(nodes, generator) for _ in range(count)]
    return Workload(f"{nodes} nodes", [graphs], nodes)
