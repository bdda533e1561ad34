"""From a list of graphs to a packed batch."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from .._native import C, threads
from ..batch import GraphBatch
from ..config import GraphormerConfig
from ..dialects import (
    BUILT_IN_EDGE_ROWS,
    DIALECTS,
    DIRECT_EDGE_OFFSET,
    PADDING_SHIFT,
    PATH_EDGE_OFFSET,
)
from ..featurization import check_featurization
from ..layout import PairLayout
from ..limits import UNREACHABLE, long_path_error, one_way_edge_error
from .graphs import Array, GraphList, read_graphs, stack_labels, warn_of_conflicts
from .node_data import join_node_field
from .spares import Capacities, pad_to_capacity


def collate(
    graphs: Iterable[Any],
    config: GraphormerConfig,
    *,
    keep: Iterable[str] = (),
    capacity: Capacities | None = None,
    featurization: str | None = None,
) -> GraphBatch:
    """Finds all shortest paths and packs the graphs for a model with this config.

    A graph is a mapping with `num_nodes`, `edge_index`, `node_feat` and `edge_feat` (or
    `edge_attr`), a PyG `Data` or a networkx graph. A PyG `Batch` is a list of graphs.
    For a `DataLoader`, use `collate_fn=functools.partial(collate, config=config)`.
    `keep` names per-node fields to carry along in `batch.node_data`.
    A `capacity`, or the first of several that fits, pads the batch to shapes that never vary.
    `featurization` declares how the graphs were made, for those that do not say so themselves.
    """
    if not isinstance(config, GraphormerConfig):
        raise TypeError(f"config must be graphormer_fast's GraphormerConfig, not {type(config)}")
    dialect = DIALECTS[config.dialect]
    keep = [keep] if isinstance(keep, str) else list(keep)
    listed = read_graphs(graphs, config.node_limit, keep)
    check_featurization(listed.fields, config, featurization)
    node_rows = C.embedding_rows(
        listed.node_feat,
        listed.node_counts,
        "node_feat",
        dialect.node_offset,
        config.num_atoms + 1,
        0,
    )
    edge_rows = C.embedding_rows(
        listed.edge_feat,
        listed.edge_counts,
        "edge_feat",
        PATH_EDGE_OFFSET if config.multi_hop else DIRECT_EDGE_OFFSET,
        config.num_edges + 1,
        0,
    )
    edge_types, examples = C.intern_rows(edge_rows)
    native = C.Graphs(listed.node_counts, listed.edge_counts, listed.edge_index, edge_types, 0)
    warn_of_conflicts(native)
    if config.directed_degrees is None:
        _check_undirected(listed)

    sizes = np.array(listed.node_counts, np.int64) + 1
    vnode_tokens = sizes.cumsum() - sizes
    is_node = np.ones(len(node_rows) + len(sizes), bool)
    is_node[vnode_tokens] = False
    incoming, outgoing = native.degrees()
    if not config.directed_degrees:
        incoming = outgoing
    in_degree_rows = _degree_rows(incoming, "num_in_degree", config, sizes)
    out_degree_rows = _degree_rows(outgoing, "num_out_degree", config, sizes)
    labelled = any(label is not None for label in listed.labels)
    y = _labels(listed.labels) if labelled else None

    ids, distance, relation_edges = native.relations(
        config.hops, config.multi_hop, dialect.legacy_paths, threads()
    )
    _check_distances(distance, ids, sizes, config)
    if not config.clamp_distances:
        _check_path_lengths(listed, distance, ids)
    built_in = np.array(BUILT_IN_EDGE_ROWS, np.int64)[:, None].repeat(edge_rows.shape[1], axis=1)
    tensor = torch.from_numpy
    batch = GraphBatch(
        layout=PairLayout.of(tensor(sizes), tensor(ids)),
        vnode_tokens=tensor(vnode_tokens),
        node_tokens=tensor(is_node.nonzero()[0]),
        relation_distance=tensor(distance),
        y=None if y is None else tensor(y),
        node_data={name: join_node_field(listed, name) for name in keep},
        node_rows=tensor(node_rows),
        in_degree_rows=tensor(in_degree_rows),
        out_degree_rows=tensor(out_degree_rows),
        edge_rows=tensor(np.concatenate([built_in, edge_rows[examples]])),
        relation_edges=tensor(relation_edges),
        signature=config.signature,
    )
    return batch if capacity is None else pad_to_capacity(batch, capacity)


def _labels(labels: list[Any]) -> Array:
    """Arrays and tensors keep their dtype. Python floats become float32, as in `torch.tensor`."""
    y = stack_labels(labels)
    typed = any(hasattr(label, "dtype") for label in labels)
    return y.astype(np.float32) if y.dtype == np.float64 and not typed else y


def _locate(index: int, counts: Array) -> tuple[int, int]:
    """The graph that holds a flat index, and the index within it."""
    ends = np.cumsum(counts)
    graph = int(np.searchsorted(ends, index, side="right"))
    return graph, int(index - ends[graph] + counts[graph])


def _check_undirected(graphs: GraphList) -> None:
    edges, counts = graphs.edge_index, np.array(graphs.edge_counts)
    if not (counts & 1).any() and (edges[:, ::2] == edges[::-1, 1::2]).all():
        return  # as in molecules, every edge is followed by its reverse
    side = max(graphs.node_counts)
    keys, reverse_keys = (
        (np.arange(len(counts)) * side**2).repeat(counts) + edges * side + edges[::-1]
    )
    # Sorting is much faster than `isin`, and settles it unless an edge is listed twice.
    if (np.sort(keys) != np.sort(reverse_keys)).any():
        one_way = ~np.isin(reverse_keys, keys)
        if one_way[edge := int(one_way.argmax())]:
            raise one_way_edge_error(_locate(edge, counts)[0], *edges[:, edge])


def _check_path_lengths(graphs: GraphList, distance: Array, ids: Array) -> None:
    """The search stops at the longest distance, so a longer path has an edge from there onward."""
    if max(graphs.node_counts) <= UNREACHABLE or UNREACHABLE - 1 not in distance:
        return
    first_pair = first_edge = 0
    for graph, (nodes, edges) in enumerate(
        zip(graphs.node_counts, graphs.edge_counts, strict=True)
    ):
        pairs = ids[first_pair : (first_pair := first_pair + (nodes + 1) ** 2)]
        source, target = graphs.edge_index[:, first_edge : (first_edge := first_edge + edges)]
        for node, row in enumerate(pairs.reshape(nodes + 1, -1)[1:, 1:]):
            beyond = distance[row[source]] == UNREACHABLE - 1
            beyond &= distance[row[target]] == UNREACHABLE
            if beyond.any():
                raise long_path_error(graph, node, target[beyond.argmax()])


def _degree_rows(degrees: Array, table: str, config: GraphormerConfig, sizes: Array) -> Array:
    most = getattr(config, table) - 1 - PADDING_SHIFT
    if config.clamp_degrees:
        degrees = np.minimum(degrees, most)
    elif degrees.max() > most:
        index = int(np.argmax(degrees > most))
        graph, node = _locate(index, sizes - 1)
        raise ValueError(
            f"graph {graph}: node {node} has degree {degrees[index]}, but {table} = "
            f"{getattr(config, table)} allows {most}; set clamp_degrees=True or raise {table}"
        )
    return degrees + PADDING_SHIFT


def _check_distances(distance: Array, ids: Array, sizes: Array, config: GraphormerConfig) -> None:
    if config.num_spatial > UNREACHABLE + PADDING_SHIFT:
        return
    too_far = distance + PADDING_SHIFT >= config.num_spatial
    if too_far.any():
        relation = int(np.argmax(too_far))
        graph, _ = _locate(int(np.argmax(ids == relation)), sizes**2)
        raise ValueError(
            f"graph {graph}: distance {distance[relation]} is past the table of num_spatial = "
            f"{config.num_spatial} rows (no path counts as {C.UNREACHABLE})"
        )
