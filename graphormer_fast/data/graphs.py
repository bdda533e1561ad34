"""Reads users' graphs into checked integer arrays. Imports neither torch nor a graph library."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._native import C
from ..featurization import KEY as FEATURIZATION
from ..limits import NODE_LIMIT as NODE_LIMIT

Array: TypeAlias = NDArray[Any]

NODE_FIELDS = ("node_feat", "x")
EDGE_FIELDS = ("edge_feat", "edge_attr")
LABEL_FIELDS = ("labels", "y")
# Where PyG's ToSparseTensor and ToDense put the edges.
_ADJACENCY_FIELDS = ("adj_t", "adj")
_ALL_FIELDS = (
    "num_nodes",
    "edge_index",
    *_ADJACENCY_FIELDS,
    *NODE_FIELDS,
    *EDGE_FIELDS,
    *LABEL_FIELDS,
    FEATURIZATION,
)
_INT64 = np.dtype(np.int64)


def to_numpy(value: Any, position: int, field: str) -> Array:
    """A list, array or tensor as an array, without a copy where possible."""
    if hasattr(value, "detach"):
        try:
            return value.numpy(force=True)
        except TypeError:  # NumPy has no bfloat16
            return value.float().numpy(force=True)
    try:
        return np.asarray(value)
    except ValueError:
        lengths = [len(row) if hasattr(row, "__len__") else 1 for row in value]
        odd = next((i for i, length in enumerate(lengths) if length != lengths[0]), 0)
        raise ValueError(
            f"graph {position}: {field} is ragged: row {odd} has {lengths[odd]} entries, "
            f"and row 0 has {lengths[0]}"
        ) from None


def to_integers(value: Any, position: int, field: str) -> Array:
    """`value` as an int64 array. A number that the conversion would change is an error."""
    if type(value) is np.ndarray and value.dtype is _INT64:
        return value
    array = to_numpy(value, position, field)
    kind = array.dtype.kind
    if kind == "O" and any(hasattr(row, "__len__") for row in array.flat):
        rows = [row.tolist() if hasattr(row, "tolist") else row for row in array]
        array = to_numpy(rows, position, field)
        kind = array.dtype.kind
    if kind in "ib" or array.size == 0:
        return array.astype(np.int64, copy=False)
    if kind not in "ufO" or (kind == "O" and any(isinstance(x, str) for x in array.flat)):
        raise TypeError(f"graph {position}: {field} must hold numbers, not {array.dtype}")
    try:
        wide = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"graph {position}: {field} must hold numbers ({error})") from None
    for bad, cause in (
        (~np.isfinite(wide) | (wide != np.floor(wide)), "is not a whole number"),
        (np.abs(wide) >= 2.0**63, "overflows a 64-bit integer"),
    ):
        if bad.any():
            at = np.argwhere(bad)[0].tolist()
            raise ValueError(f"graph {position}: {field}{at or ''} = {array[tuple(at)]} {cause}")
    return array.astype(np.int64)


def check_node_count(nodes: int, position: int, node_limit: int) -> None:
    if nodes < 1:
        raise ValueError(f"graph {position}: num_nodes is {nodes}, but a graph needs a node")
    if nodes > node_limit:
        raise ValueError(
            f"graph {position}: num_nodes is {nodes}, above node_limit = {node_limit}. "
            "Memory grows as nodes^2; raise node_limit if you have it"
        )


def first_field(fields: Mapping[str, Any], names: tuple[str, ...]) -> tuple[str, Any]:
    """The name and value of the first of these fields that is not None."""
    for name in names:
        value = fields.get(name)
        if value is not None:
            return name, value
    return names[0], None


def _from_networkx(graph: Any, position: int, keep: Sequence[str]) -> dict[str, Any]:
    number = {node: i for i, node in enumerate(graph)}
    edges = list(graph.edges(data=True))
    if not graph.is_directed():
        edges = [edge for u, v, data in edges for edge in ((u, v, data), (v, u, data))]
    fields = {name: graph.graph.get(name) for name in (*LABEL_FIELDS, FEATURIZATION)}
    fields["num_nodes"] = len(number)
    fields["edge_index"] = [[number[edge[end]] for edge in edges] for end in (0, 1)]
    for names, items in (
        *((names, list(graph.nodes(data=True))) for names in (NODE_FIELDS, *zip(keep))),
        (EDGE_FIELDS, [((u, v), data) for u, v, data in edges]),
    ):
        values = [first_field(data, names)[1] for _, data in items]
        missing = [key for (key, _), value in zip(items, values, strict=True) if value is None]
        if len(missing) == len(items):
            continue
        if missing:
            raise ValueError(f"graph {position}: {names[0]} is missing on {missing[0]!r}")
        fields[names[0]] = values
    return fields


def fields_of(graph: Any, position: int, keep: Sequence[str] = ()) -> Mapping[str, Any]:
    """A mapping, PyG `Data` or networkx graph as a mapping."""
    if type(graph) is dict or isinstance(graph, Mapping):
        return graph
    if hasattr(graph, "to_data_list"):
        raise TypeError(f"graph {position} is a PyG Batch; pass the Batch itself, not in a list")
    if hasattr(graph, "edge_index"):
        return {name: getattr(graph, name, None) for name in (*_ALL_FIELDS, *keep)}
    if hasattr(graph, "is_directed") and hasattr(graph, "adj"):
        return _from_networkx(graph, position, keep)
    raise TypeError(
        f"graph {position} is a {type(graph).__name__}, not a mapping, a PyG Data or a "
        "networkx graph"
    )


def _features(
    fields: Mapping[str, Any], names: tuple[str, ...], position: int
) -> tuple[str, Array | None]:
    name, value = first_field(fields, names)
    if value is None:
        return name, None
    array = to_integers(value, position, name)
    if array.ndim == 1:
        return name, array[:, None]
    if array.ndim != 2 or (len(array) and not array.shape[1]):
        raise ValueError(f"graph {position}: {name} has shape {array.shape}, not [rows, columns]")
    return name, array


def read_graph(
    fields: Mapping[str, Any], position: int, node_limit: int
) -> tuple[int, Array, Array | None, Array | None]:
    """num_nodes, edge_index [2, edges], node_feat [nodes, columns], edge_feat [edges, columns]."""
    adjacency_name, adjacency = first_field(fields, _ADJACENCY_FIELDS)
    if adjacency is not None and fields.get("edge_index") is None:
        raise ValueError(
            f"graph {position} has its edges in {adjacency_name}, not in edge_index; leave out "
            "ToDense, or use ToSparseTensor(remove_edge_index=False)"
        )
    node_name, node_feat = _features(fields, NODE_FIELDS, position)
    edge_name, edge_feat = _features(fields, EDGE_FIELDS, position)
    nodes = fields.get("num_nodes")
    if nodes is None:
        if node_feat is None:
            raise ValueError(f"graph {position}: give num_nodes or node_feat")
        nodes = len(node_feat)
    elif type(nodes) is not int:
        count = to_integers(nodes, position, "num_nodes")
        if count.size != 1:
            raise ValueError(f"graph {position}: num_nodes is {nodes}, not one number")
        nodes = count.item()
    check_node_count(nodes, position, node_limit)

    if "edge_index" not in fields:
        raise ValueError(f"graph {position}: edge_index is missing; use [[], []] for no edges")
    edge_index = fields["edge_index"]
    edge_index = to_integers([] if edge_index is None else edge_index, position, "edge_index")
    if edge_index.size == 0:
        edge_index = edge_index.reshape(2, 0)
    elif edge_index.ndim != 2 or len(edge_index) != 2:
        raise ValueError(
            f"graph {position}: edge_index has shape {edge_index.shape}, not [2, edges]"
        )

    if node_feat is not None and len(node_feat) != nodes:
        raise ValueError(
            f"graph {position}: {node_name} has {len(node_feat)} rows, but num_nodes is {nodes}"
        )
    if edge_feat is not None and len(edge_feat) != edge_index.shape[1]:
        raise ValueError(
            f"graph {position}: {edge_name} has {len(edge_feat)} rows, but edge_index has "
            f"{edge_index.shape[1]} edges"
        )
    return nodes, edge_index, node_feat, edge_feat


def default_features(rows: int) -> Array:
    """What transformers gives a graph without features: one column of ones."""
    return np.ones((rows, 1), np.int64)


def _join_features(arrays: list[Array | None], counts: list[int], field: str) -> Array:
    """Concatenates the graphs' features. A graph without rows may have any number of columns."""
    positions = [g for g, count in enumerate(counts) if count]
    present = [array for g in positions if (array := arrays[g]) is not None]
    if not positions:
        return np.zeros((0, max(1 if a is None else a.shape[1] or 1 for a in arrays)), np.int64)
    if not present:
        return default_features(sum(counts))
    if len(present) < len(positions) or len({array.shape[1] for array in present}) > 1:
        widths = {g: 0 if (a := arrays[g]) is None else a.shape[1] for g in positions}
        first = positions[0]
        odd = next(g for g in positions if widths[g] != widths[first])
        raise ValueError(
            f"graph {odd}: {field} has {widths[odd]} columns, but graph {first}'s has "
            f"{widths[first]}"
        )
    return np.ascontiguousarray(np.concatenate(present))


@dataclass
class GraphList:
    """The arrays of many graphs, concatenated. `edge_index` numbers nodes within each graph."""

    node_counts: list[int]
    edge_counts: list[int]
    edge_index: Array
    node_feat: Array
    edge_feat: Array
    labels: list[Any]
    fields: Sequence[Mapping[str, Any]] = ()
    """Each graph as it was given, with at least the fields to keep."""


def each_graph(graphs: Any) -> Iterable[Any]:
    """The graphs of a list, a data set or a PyG `Batch`. A single graph is an error."""
    if hasattr(graphs, "to_data_list"):
        graphs = graphs.to_data_list()
    elif isinstance(graphs, Mapping | str) or hasattr(graphs, "adj") or _is_one_data(graphs):
        raise TypeError(f"expected a list of graphs, not one {type(graphs).__name__}")
    if not isinstance(graphs, Iterable) and not hasattr(graphs, "__getitem__"):
        raise TypeError(f"expected a list of graphs, not a {type(graphs).__name__}")
    return graphs


def read_graphs(graphs: Any, node_limit: int, keep: Sequence[str] = ()) -> GraphList:
    # Plain dicts are the common case, and a function call per graph would show in the profile.
    fields = [
        graph if type(graph) is dict else fields_of(graph, position, keep)
        for position, graph in enumerate(each_graph(graphs))
    ]
    if not fields:
        raise ValueError("the batch is empty: there must be at least one graph")
    labels = [graph.get("y") if (y := graph.get("labels")) is None else y for graph in fields]
    if joined := C.join_graphs(fields, node_limit):
        return GraphList(*joined, labels, fields)
    read = [read_graph(graph, position, node_limit) for position, graph in enumerate(fields)]
    node_counts, edge_indices, node_feats, edge_feats = map(list, zip(*read, strict=True))
    edge_counts = [edge_index.shape[1] for edge_index in edge_indices]
    return GraphList(
        node_counts,
        edge_counts,
        np.ascontiguousarray(np.concatenate(edge_indices, axis=1)),
        _join_features(node_feats, node_counts, NODE_FIELDS[0]),
        _join_features(edge_feats, edge_counts, EDGE_FIELDS[0]),
        labels,
        fields,
    )


def _is_one_data(graphs: Any) -> bool:
    """PyG's in-memory data sets have `edge_index` too, but no `stores`."""
    return hasattr(type(graphs), "stores")


def stack_labels(labels: list[Any]) -> Array:
    """[graphs, labels per graph]. None inside a graph's labels becomes NaN."""
    rows: list[Array] = []
    for position, label in enumerate(labels):
        if label is None:
            raise ValueError(f"graph {position}: y is missing")
        row = to_numpy(label, position, "y").reshape(-1)
        if row.dtype.kind not in "biufO":
            raise TypeError(f"graph {position}: y must hold numbers, not {row.dtype}")
        if rows and len(row) != len(rows[0]):
            raise ValueError(
                f"graph {position}: y has {len(row)} values, but graph 0's has {len(rows[0])}"
            )
        rows.append(row.astype(np.float64) if row.dtype.kind == "O" else row)
    return np.array(rows)


def warn_of_conflicts(graphs: C.Graphs) -> None:
    if conflicts := graphs.conflicts():
        position, source, target = conflicts[0]
        others = f" So do {len(conflicts) - 1} more graphs." if len(conflicts) > 1 else ""
        warnings.warn(
            f"graph {position} lists the edge {source} -> {target} more than once with different "
            f"features; the last is used.{others}",
            stacklevel=3,
        )
