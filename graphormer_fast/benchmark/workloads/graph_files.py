"""Graphs that are not molecules: a saved list of PyG graphs, or arrays in an `.npz`."""

import pickle
import random
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...checkpoints.unpickle import load_inert, unwrap
from ...data.graphs import (
    EDGE_FIELDS,
    NODE_FIELDS,
    NODE_LIMIT,
    Array,
    default_features,
    first_field,
    read_graph,
    to_numpy,
)
from . import Graph, Workload, batched

SUFFIXES = (".npz", ".pt", ".pth")
_MOST_CATEGORIES = 500


def read_npz(path: Path) -> list[Mapping[str, Any]]:
    """All of the file's graphs, in order. docs/benchmark.md describes the arrays."""
    with np.load(path, allow_pickle=False) as file:
        if missing := [name for name in ("node_ptr", "edge_ptr", "edge_index") if name not in file]:
            raise ValueError(f"it lacks {' and '.join(missing)}")
        nodes, edges, edge_index = file["node_ptr"], file["edge_ptr"], file["edge_index"]
        labels = file["node_label"] if "node_label" in file else None
    if edge_index.ndim != 2 or nodes.ndim != 1 or nodes.shape != edges.shape or not len(nodes):
        raise ValueError("edge_index must be [2, edges], and node_ptr and edge_ptr [graphs + 1]")
    ends = {
        "node_ptr": nodes[-1] if labels is None else len(labels),
        "edge_ptr": edge_index.shape[1],
    }
    for (name, end), starts in zip(ends.items(), (nodes, edges), strict=True):
        if starts[0] != 0 or starts[-1] != end or (starts[1:] < starts[:-1]).any():
            raise ValueError(f"{name} must rise from 0 to {end}")
    return [
        {
            "num_nodes": int(nodes[g + 1] - nodes[g]),
            "edge_index": edge_index[:, edges[g] : edges[g + 1]],
            "x": None if labels is None else labels[nodes[g] : nodes[g + 1]],
        }
        for g in range(len(nodes) - 1)
    ]


def _read_saved_list(path: Path) -> list[Mapping[str, Any]]:
    """Reads PyG graphs without running or importing anything that the file names."""
    saved = load_inert(path)
    if not isinstance(saved, list):
        raise ValueError("it holds no list; save one with torch.save(list(dataset), path)")
    graphs: list[Mapping[str, Any]] = []
    for position, graph in enumerate(saved):
        fields = unwrap(graph)
        for inner in ("_store", "_mapping"):  # where PyG's Data keeps them
            fields = unwrap(fields.get(inner, fields)) if isinstance(fields, dict) else None
        if not isinstance(fields, dict) or "edge_index" not in fields:
            raise ValueError(f"graph {position} is neither a PyG Data nor a dict with edge_index")
        graphs.append(fields)
    return graphs


def _as_categories(graphs: list[Mapping[str, Any]], names: tuple[str, ...]) -> list[Array | None]:
    """Each graph's features as the categories that Graphormer embeds, or None if they are not."""
    name = first_field(graphs[0], names)[0]
    values = [graph.get(name) for graph in graphs]
    arrays = [None if x is None else to_numpy(x, g, name) for g, x in enumerate(values)]
    present = [x for x in arrays if x is not None]
    if not present:
        return arrays
    for position, x in enumerate(arrays):
        if (
            x is None
            or x.dtype.kind not in "biuf"
            or (len(x) and x.shape[1:] != present[0].shape[1:])
        ):
            raise ValueError(f"graph {position}: {name} must be a tensor, as wide as graph 0's")
    joined = np.concatenate([x for x in present if len(x)] or present)
    is_binary = joined.ndim == 2 and joined.shape[1] > 1 and np.isin(joined, (0, 1)).all()
    if is_binary and (joined.sum(1) == 1).all() and joined.shape[1] <= _MOST_CATEGORIES:
        print(f"{name} is one-hot, so its argmax is used", file=sys.stderr)
        return [x.reshape(len(x), joined.shape[1]).argmax(1) for x in present]
    if not np.isin(joined, np.arange(_MOST_CATEGORIES)).all():
        print(f"{name} does not hold small whole numbers, so it is left out", file=sys.stderr)
        return [None] * len(graphs)
    return [x.reshape(len(x), *joined.shape[1:]) for x in present]


def _shuffled(graphs: list[Mapping[str, Any]]) -> Iterator[Graph]:
    node_feats, edge_feats = (_as_categories(graphs, names) for names in (NODE_FIELDS, EDGE_FIELDS))
    for g in random.Random(0).sample(range(len(graphs)), len(graphs)):
        saved = graphs[g]
        fields = {"edge_index": saved["edge_index"], "x": node_feats[g], "edge_attr": edge_feats[g]}
        rows = first_field(saved, NODE_FIELDS)[1]
        fields["num_nodes"] = saved.get("num_nodes") if rows is None else len(rows)
        if fields["num_nodes"] is None:  # PyG's own rule
            fields["num_nodes"] = to_numpy(saved["edge_index"], g, "edge_index").max(initial=-1) + 1
        nodes, edge_index, x, edge_attr = read_graph(fields, g, NODE_LIMIT)
        if ((edge_index < 0) | (edge_index >= nodes)).any():
            raise ValueError(f"graph {g}: edge_index names a node outside 0 to {nodes - 1}")
        yield {
            "num_nodes": nodes,
            "edge_index": edge_index,
            "node_feat": default_features(nodes) if x is None else x,
            "edge_feat": default_features(edge_index.shape[1]) if edge_attr is None else edge_attr,
        }


def load(path: Path, batch_size: int, batches: int, nodes: int | None = None) -> Workload:
    """Shuffled batches from a uniform sample of the file's graphs."""
    try:
        graphs = (read_npz if path.suffix.lower() == ".npz" else _read_saved_list)(path)
        if not graphs:
            raise ValueError("it holds no graph")
        return batched(path.name, _shuffled(graphs), batch_size, batches, nodes)
    except (
        ValueError,
        TypeError,
        LookupError,
        EOFError,
        RuntimeError,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
    ) as error:
        raise ValueError(f"cannot take graphs from {path}: {error}") from None
