"""Collation: from graphs to a batch with their shortest paths."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import graphormer_fast as gf

from ... import reference
from ...compat import fairseq, hf
from ...data.graphs import Array
from ...limits import UNREACHABLE
from .. import memory
from ..case import OURS, Case, Contender, Settings, Unavailable, in_turn
from ..peers import transformers as transformers_peer
from ..timing import fastest
from ..workloads import Graph, Workload

PEERS = (
    "hf-collator",
    "hf-collator-capped",
    "fairseq-collator",
    "hf-items",
    "fairseq-items",
    "reference",
    "transformers",
    "scipy",
    "rustworkx",
)
# Above these sizes, a cubic peer would take minutes.
_MOST_NUMBA_NODES, _MOST_CYTHON_NODES = 1024, 511

# Per graph: distances [nodes, nodes], and path edges [nodes, nodes, hops, columns] if found.
Paths = list[tuple[Array, Array | None]]


def _from_packed(batch: gf.GraphBatch, graphs: list[Graph]) -> Paths:
    blocks = batch.relation_ids.long().split(batch.sizes.square().tolist())
    ids = [x.view(n, n)[1:, 1:] for x, n in zip(blocks, batch.sizes.tolist(), strict=True)]
    edges = batch.edge_rows[batch.relation_edges]
    return [
        (
            batch.relation_distance[x].numpy(),
            edges[x].numpy() if len(x) <= _MOST_NUMBA_NODES else None,
        )
        for x in ids
    ]


def _from_padded(batch: dict[str, Any], graphs: list[Graph]) -> Paths:
    edges = batch["edge_input"] if "edge_input" in batch else batch["input_edges"]
    sizes = [graph["num_nodes"] for graph in graphs]
    return [
        (batch["spatial_pos"][g, :n, :n].numpy() - 1, edges[g, :n, :n].numpy())
        for g, n in enumerate(sizes)
    ]


def _from_distances(matrices: list[Array], graphs: list[Graph]) -> Paths:
    return [(np.minimum(matrix, UNREACHABLE), None) for matrix in matrices]


def _scipy_distances(graphs: list[Graph], method: str) -> list[Array]:
    from scipy.sparse import csgraph, csr_matrix

    def distances(n: int, edge_index: Array) -> Any:
        adjacency = csr_matrix((np.ones(edge_index.shape[1]), tuple(edge_index)), (n, n))
        return csgraph.shortest_path(adjacency, method, unweighted=True)

    return [distances(graph["num_nodes"], graph["edge_index"]) for graph in graphs]


def _rustworkx_distances(graphs: list[Graph]) -> list[Array]:
    import rustworkx

    found = []
    for graph in graphs:
        theirs = rustworkx.PyDiGraph()
        theirs.add_nodes_from(range(graph["num_nodes"]))
        theirs.add_edges_from_no_data(list(zip(*graph["edge_index"].tolist(), strict=True)))
        found.append(rustworkx.digraph_distance_matrix(theirs, null_value=np.inf))
    return found


def _mismatch(found: Paths, expected: Paths) -> float:
    """The error of exact results: 1 if any distance or path differs, and otherwise 0."""
    for (distance, edges), (true_distance, true_edges) in zip(found, expected, strict=True):
        if not np.array_equal(distance, true_distance):
            return 1.0
        if edges is not None and true_edges is not None:
            hops = min(edges.shape[2], true_edges.shape[2])
            if not np.array_equal(edges[:, :, :hops], true_edges[:, :, :hops]):
                return 1.0
    return 0.0


def case(workload: Workload, settings: Settings, training: bool = False) -> Case:
    config, first, hops = settings.config, workload.batches[0], settings.config.multi_hop_max_dist
    cpu = torch.device("cpu")
    if workload.largest() > _MOST_CYTHON_NODES:  # the padded reference would not fit
        first = first[:4]
    if workload.largest() <= _MOST_NUMBA_NODES:
        expected = _from_padded(reference.dense_batch(first, config), first)
    else:
        expected = _from_distances(_scipy_distances(first, "D"), first)

    def contender(
        build: Callable[[list[Graph]], Any], read: Any, note: str = "", peer: bool = True
    ) -> Contender:
        run = in_turn(functools.partial(build, batch) for batch in workload.batches)
        return Contender(run, _mismatch(read(build(first), first), expected), note, peer)

    def padded(build: Any, note: str, cap: int | None = None, most_nodes: int = 2**31) -> Contender:
        if workload.largest() > most_nodes:
            raise Unavailable(f"left out above {most_nodes} nodes, where it takes minutes")
        for batch in workload.batches:
            depth = cap or int(gf.collate(batch, config).relation_distance.max())
            pairs = len(batch) * max(graph["num_nodes"] for graph in batch) ** 2
            memory.require(pairs * (depth + 2) * batch[0]["edge_feat"].shape[1] * 12, cpu)
        return contender(build, _from_padded, note, peer=not note.startswith("ours"))

    def hf_items(graphs: list[Graph]) -> Any:
        return hf.GraphormerDataCollator()([hf.preprocess_item(graph) for graph in graphs])

    def fairseq_on_the_fly(graphs: list[Graph]) -> Any:
        return fairseq.collator(graphs, None, hops, on_the_fly_processing=True)

    def fairseq_items(graphs: list[Graph]) -> Any:
        items = [
            fairseq.preprocess_item(SimpleNamespace(**graph), multi_hop_max_dist=hops)
            for graph in graphs
        ]
        return fairseq.collator(items, None, hops)

    def scipy() -> Contender:
        methods = ["D", "FW"] if workload.largest() <= _MOST_NUMBA_NODES else ["D"]
        best = fastest(methods, lambda m: functools.partial(_scipy_distances, first[:8], m), cpu)
        build = functools.partial(_scipy_distances, method=best)
        return contender(build, _from_distances, f"distances only, method {best}")

    on_the_fly = functools.partial(hf.GraphormerDataCollator, on_the_fly_processing=True)
    numba = functools.partial(reference.dense_batch, config=config)
    contenders = {
        OURS: lambda: contender(lambda x: gf.collate(x, config), _from_packed, peer=False),
        "hf-collator": lambda: padded(on_the_fly(), "ours, dense"),
        "hf-collator-capped": lambda: padded(
            on_the_fly(multi_hop_max_dist=hops), "ours, dense", hops
        ),
        "fairseq-collator": lambda: padded(fairseq_on_the_fly, "ours, dense", hops),
        "hf-items": lambda: padded(hf_items, "ours, dense, item by item"),
        "fairseq-items": lambda: padded(fairseq_items, "ours, dense, item by item", hops),
        "reference": lambda: padded(numba, "numba", hops, _MOST_NUMBA_NODES),
        "transformers": lambda: padded(
            transformers_peer.collate, "Cython", None, _MOST_CYTHON_NODES
        ),
        "scipy": scipy,
        "rustworkx": lambda: contender(_rustworkx_distances, _from_distances, "distances only"),
    }
    return Case("preprocess", "collation", workload, f"{hops} hops", 0, contenders)
