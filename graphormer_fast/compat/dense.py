"""The dense arrays that both hosts' collators build. Internal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from .._native import C, threads
from ..data.graphs import (
    Array,
    GraphList,
    default_features,
    read_graph,
    to_integers,
    to_numpy,
    warn_of_conflicts,
)
from ..dialects import DIALECTS, DIRECT_EDGE_OFFSET, PADDING_SHIFT

# The collators have no config, so a feature is only checked against what int32 can index.
_ANY_TABLE = 2**31 - 2
_PLAIN_INTEGERS = (np.dtype(np.int64), np.dtype(np.int32))


def hop_limit(multi_hop_max_dist: int | None) -> int:
    if multi_hop_max_dist is None:
        return C.UNREACHABLE
    if not isinstance(multi_hop_max_dist, int | Integral) or multi_hop_max_dist < 1:
        raise ValueError(f"multi_hop_max_dist = {multi_hop_max_dist!r} is not a positive integer")
    return int(multi_hop_max_dist)


def one_graph(fields: Mapping[str, Any], position: int, node_limit: int) -> GraphList:
    if joined := C.join_graphs([fields], node_limit):
        return GraphList(*joined, [])
    nodes, edge_index, node_feat, edge_feat = read_graph(fields, position, node_limit)
    edges = edge_index.shape[1]
    return GraphList(
        [nodes],
        [edges],
        np.ascontiguousarray(edge_index),
        default_features(nodes) if node_feat is None else np.ascontiguousarray(node_feat),
        default_features(edges) if edge_feat is None else np.ascontiguousarray(edge_feat),
        [],
    )


@dataclass
class DenseGraphs:
    node_rows: Array
    """[nodes, columns], graph after graph."""
    degrees: Array
    """[nodes], without the padding's shift."""
    spatial_pos: Array
    attn_edge_type: Array
    path_edges: Array
    """Like `spatial_pos` and `attn_edge_type`, padded to [graphs, nodes, nodes, ...]."""


def dense_graphs(
    listed: GraphList,
    position: int,
    node_offset: int,
    hops: int,
    *,
    legacy: bool = False,
    shifted: bool,
    narrow: bool = False,
) -> DenseGraphs:
    """Finds the paths and embedding rows. Errors number the graphs from `position` on."""
    nodes, edges = listed.node_counts, listed.edge_counts
    node_rows = C.embedding_rows(
        listed.node_feat, nodes, "node_feat", node_offset, _ANY_TABLE, position
    )
    edge_rows = C.embedding_rows(
        listed.edge_feat, edges, "edge_feat", DIRECT_EDGE_OFFSET, _ANY_TABLE, position
    )
    types, examples = C.intern_rows(edge_rows)
    graphs = C.Graphs(nodes, edges, listed.edge_index, types, position)
    warn_of_conflicts(graphs)
    pairs = graphs.padded_pairs(
        edge_rows.take(examples, 0), hops, legacy, shifted, narrow, np.zeros, threads()
    )
    return DenseGraphs(node_rows, graphs.degrees()[1], *pairs)


def stack_graphs(
    listed: GraphList, node_offset: int, hops: int, legacy: bool = False
) -> dict[str, Array]:
    """The same padded arrays as `stack_items`, computed directly from raw graphs."""
    dense = dense_graphs(listed, 0, node_offset, hops, legacy=legacy, shifted=True)
    count, n, _, hops, columns = dense.path_edges.shape
    is_node = np.arange(n) < np.array(listed.node_counts)[:, None]
    arrays = {
        "nodes": np.zeros((count, n, dense.node_rows.shape[1]), np.int64),
        "degrees": np.zeros((count, n), np.int64),
        "attn_bias": np.zeros((count, n + 1, n + 1), np.float32),
        "spatial_pos": dense.spatial_pos,
        "attn_edge_type": dense.attn_edge_type,
        "path_edges": dense.path_edges if hops else np.zeros((count, 1, 1, 1, columns), np.int64),
    }
    arrays["nodes"][is_node] = dense.node_rows
    arrays["degrees"][is_node] = dense.degrees + PADDING_SHIFT
    return arrays


@dataclass
class Item:
    """One preprocessed graph, from our `preprocess_item` or the host's."""

    position: int
    nodes: Array
    degrees: Array
    attn_bias: Array
    spatial_pos: Array
    attn_edge_type: Array
    path_edges: Array


def read_item(position: int, names: Sequence[str], values: Sequence[Any]) -> Item:
    """Checks one item's arrays, given with the host's names in the order of `Item`'s fields."""
    arrays = []
    for name, value in zip(names, values, strict=True):
        if value is None:
            raise ValueError(f"graph {position}: {name} is missing; run preprocess_item first")
        array = value if type(value) is np.ndarray else to_numpy(value, position, name)
        if name != "attn_bias" and array.dtype not in _PLAIN_INTEGERS:
            array = to_integers(array, position, name)
        arrays.append(array)
    if arrays[-1].ndim == 3 and not arrays[-1].size:  # methane as lists, whose last axis is lost
        arrays[-1] = arrays[-1][..., None]
    n = len(arrays[0]) if arrays[0].ndim else 0
    leading = ((n,), (n,), (n + 1, n + 1), (n, n), (n, n), (n, n))
    for name, array, shape, axes in zip(names, arrays, leading, (2, 1, 2, 2, 3, 4), strict=True):
        if array.ndim != axes or array.shape[:2][: len(shape)] != shape or not n:
            raise ValueError(f"graph {position}: {name} has shape {array.shape} for {n} nodes")
    return Item(position, *arrays)


def _common_width(items: list[Item], arrays: list[Array], field: str) -> int:
    for item, array in zip(items, arrays, strict=True):
        if array.shape[-1] != arrays[0].shape[-1]:
            raise ValueError(
                f"graph {item.position}: {field} has {array.shape[-1]} columns, but graph "
                f"{items[0].position}'s has {arrays[0].shape[-1]}"
            )
    return int(arrays[0].shape[-1])


def _stack(arrays: list[Array], shape: tuple[int, ...], shift: int) -> Array:
    out = np.zeros((len(arrays), *shape), np.int64)
    new_axes = (None,) * (4 - len(shape))
    blocks = [x if x.strides[-1] == x.itemsize else np.ascontiguousarray(x) for x in arrays]
    C.stack_blocks([x[new_axes] for x in blocks], out[(slice(None), *new_axes)], shift, threads())
    return out


def stack_items(items: list[Item], hops: int, shift: int) -> dict[str, Array]:
    """Pads and stacks each field of `Item`. `attn_bias` is not masked yet."""
    if not items:
        raise ValueError("the batch is empty: there must be at least one graph")
    n = max(len(item.nodes) for item in items)
    nodes = [item.nodes for item in items]
    edge_types = [item.attn_edge_type for item in items]
    edges = [item.path_edges[:, :, :hops] for item in items]
    # The hosts' models fail on an empty hop axis, which a batch of single atoms would have.
    hops = max(1, *(x.shape[2] for x in edges))
    columns = edge_types[0].shape[-1]
    if any(x.shape[-1] != columns for x in edge_types + edges):
        # A graph without edges is all padding, so it agrees with any number of columns.
        bonded = [item for item in items if item.attn_edge_type.any()] or items[:1]
        both = [x for item in bonded for x in (item.attn_edge_type, item.path_edges)]
        columns = _common_width([item for item in bonded for _ in range(2)], both, "edge_feat")
        edge_types, edges = (
            [x if x.shape[-1] == columns else x[..., :0] for x in arrays]
            for arrays in (edge_types, edges)
        )
    attn_bias = np.zeros((len(items), n + 1, n + 1), np.float32)
    for slot, item in zip(attn_bias, items, strict=True):
        slot[: len(item.attn_bias), : len(item.attn_bias)] = item.attn_bias
    return {
        "nodes": _stack(nodes, (n, _common_width(items, nodes, "node_feat")), shift),
        "degrees": _stack([item.degrees for item in items], (n,), shift),
        "attn_bias": attn_bias,
        "spatial_pos": _stack([item.spatial_pos for item in items], (n, n), shift),
        "attn_edge_type": _stack(edge_types, (n, n, columns), 0),
        "path_edges": _stack(edges, (n, n, hops, columns), shift),
    }


def mask_far_pairs(arrays: dict[str, Array], dialect: str, spatial_pos_max: int) -> None:
    """Puts -inf in `attn_bias` where the distance reaches the limit, but not in the padding."""
    first_masked = spatial_pos_max - DIALECTS[dialect].mask_shift + PADDING_SHIFT
    too_far = arrays["spatial_pos"] >= max(first_masked, PADDING_SHIFT)
    np.copyto(arrays["attn_bias"][:, 1:, 1:], -np.inf, where=too_far)
