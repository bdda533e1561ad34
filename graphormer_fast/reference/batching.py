"""The reference's padded batch. Index 0 is padding in every table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..config import GraphormerConfig
from ..featurization import check_featurization
from ..limits import UNREACHABLE, long_path_error, one_way_edge_error


def _one_table(features: Any) -> NDArray[Any]:
    """Embedding rows [rows, columns]: each column has its own 512 rows of a shared table."""
    features = np.asarray(features, np.int64)
    return features + 512 * np.arange(features.shape[1]) + 1


def _dense_graph(
    graph: Mapping[str, Any], position: int, config: GraphormerConfig
) -> dict[str, NDArray[Any]]:
    from .paths import floyd_warshall, path_edges

    n, is_hf = graph["num_nodes"], config.dialect == "hf"
    source, target = np.asarray(graph["edge_index"], np.int64)
    adjacency = np.zeros((n, n), bool)
    adjacency[source, target] = True
    if config.directed_degrees is None and (one_way := adjacency & ~adjacency.T).any():
        raise one_way_edge_error(position, *np.argwhere(one_way)[0])
    edge_feat = _one_table(graph["edge_feat"])
    edge_type = np.zeros((n, n, edge_feat.shape[1]), np.int64)
    edge_type[source, target] = edge_feat + 1

    distance, split = floyd_warshall(adjacency)
    if not config.clamp_distances and n > UNREACHABLE:
        beyond = ((distance == UNREACHABLE - 1) @ adjacency) & (distance == UNREACHABLE)
        if beyond.any():
            raise long_path_error(position, *np.argwhere(beyond)[0])
    legacy = config.dialect == "fairseq-legacy"
    edges = path_edges(distance, split, edge_type, config.multi_hop_max_dist, legacy)
    mask = np.zeros((n + 1, n + 1), np.float32)
    mask[1:, 1:][distance + is_hf >= config.spatial_pos_max] = -np.inf

    in_degree = adjacency.sum(0 if config.directed_degrees else 1) + 1
    out_degree = adjacency.sum(1) + 1
    if config.clamp_degrees:
        in_degree = in_degree.clip(max=config.num_in_degree - 1)
        out_degree = out_degree.clip(max=config.num_out_degree - 1)
    return {
        "x": _one_table(graph["node_feat"]) + 1 + is_hf,
        "in_degree": in_degree,
        "out_degree": out_degree,
        "spatial_pos": distance + 1,
        "attn_edge_type": edge_type,
        "edge_input": edges + 1,
        "attn_bias": mask,
    }


def dense_batch(graphs: Sequence[Mapping[str, Any]], config: GraphormerConfig) -> dict[str, Tensor]:
    """fairseq's batch, padded with zeros, for valid graphs shaped like `from_smiles`'s.

    The hop axis always has `multi_hop_max_dist` entries, so that a graph's result does not depend
    on its batch.
    """
    check_featurization(graphs, config)
    items = [_dense_graph(graph, position, config) for position, graph in enumerate(graphs)]
    batch = {}
    for key, example in items[0].items():
        shape = np.max([item[key].shape for item in items], axis=0)
        padded = np.zeros((len(items), *shape), example.dtype)
        for slot, item in zip(padded, items, strict=True):
            slot[tuple(map(slice, item[key].shape))] = item[key]
        batch[key] = torch.from_numpy(padded)
    return batch
