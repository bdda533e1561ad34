"""microsoft/Graphormer's `preprocess_item` and `collator`, filled by C++."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dialects import DIALECTS, PADDING_SHIFT
from ..graphs import LABEL_FIELDS, NODE_LIMIT, fields_of, first_field
from .dense import dense_graphs, hop_limit, mask_far_pairs, one_graph, read_item, stack_items

__all__ = ["collator", "preprocess_item"]

_ITEM_FIELDS = ("x", "in_degree", "attn_bias", "spatial_pos", "attn_edge_type", "edge_input")


def preprocess_item(
    item: Any,
    *,
    multi_hop_max_dist: int | None = None,
    legacy: bool = False,
    node_limit: int = NODE_LIMIT,
) -> Any:
    """A shallow copy of `item`, with the reference's tensors as attributes.

    `multi_hop_max_dist` cuts the hop axis now, which the collator would do later. `legacy=True`
    selects the path rule from before June 2022. A mapping or networkx graph gives a namespace.
    """
    index = item.get("idx") if isinstance(item, Mapping) else getattr(item, "idx", None)
    position = int(index) if isinstance(index, int | Integral) else 0
    fields = fields_of(item, position)
    dense = dense_graphs(
        one_graph(fields, position, node_limit),
        position,
        DIALECTS["fairseq"].node_offset - PADDING_SHIFT,
        hop_limit(multi_hop_max_dist),
        legacy=legacy,
        shifted=False,
    )
    result = copy.copy(item) if hasattr(item, "edge_index") else SimpleNamespace(**fields)
    if isinstance(result, SimpleNamespace):
        result.y = first_field(fields, LABEL_FIELDS)[1]
    tokens = len(dense.degrees) + 1
    result.x = torch.from_numpy(dense.node_rows)
    result.attn_bias = torch.from_numpy(np.zeros((tokens, tokens), np.float32))
    result.attn_edge_type = torch.from_numpy(dense.attn_edge_type[0])
    result.spatial_pos = torch.from_numpy(dense.spatial_pos[0])
    result.in_degree = result.out_degree = torch.from_numpy(dense.degrees)
    result.edge_input = torch.from_numpy(dense.path_edges[0])
    return result


def _join_labels(labels: dict[int, Any]) -> Tensor | None:
    if all(label is None for label in labels.values()):
        return None
    rows: list[Tensor] = []
    for position, label in labels.items():
        if label is None:
            raise ValueError(f"graph {position}: y is missing")
        row = label if isinstance(label, Tensor) else torch.tensor(label)
        rows.append(row if row.dim() else row[None])
        if rows[-1].shape[1:] != rows[0].shape[1:]:
            raise ValueError(
                f"graph {position}: y has shape {list(row.shape)}, but the first graph's has "
                f"{list(rows[0].shape)}"
            )
    return torch.cat(rows)


def collator(
    items: Iterable[Any],
    max_node: int | None = 512,
    multi_hop_max_dist: int = 20,
    spatial_pos_max: int = 20,
) -> dict[str, Any]:
    """The reference's batch. None and graphs over `max_node` are left out, with a warning."""
    kept, indices, labels = [], [], {}
    for position, item in enumerate(items):
        if item is None:
            warnings.warn(f"graph {position} is None, and is left out of the batch", stacklevel=2)
            continue
        index = getattr(item, "idx", position)
        read = read_item(position, _ITEM_FIELDS, [getattr(item, n, None) for n in _ITEM_FIELDS])
        if max_node is not None and len(read.nodes) > max_node:
            warnings.warn(
                f"graph {position} (idx {int(index)}) has {len(read.nodes)} nodes, above "
                f"max_node = {max_node}, and is left out of the batch",
                stacklevel=2,
            )
            continue
        kept.append(read)
        indices.append(int(index))
        labels[position] = getattr(item, "y", None)

    arrays = stack_items(kept, hop_limit(multi_hop_max_dist), PADDING_SHIFT)
    mask_far_pairs(arrays, "fairseq", spatial_pos_max)
    for slot, item in zip(arrays["attn_bias"], kept, strict=True):
        slot[:, len(item.attn_bias) :] = -np.inf
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {
        "idx": torch.tensor(indices),
        "attn_bias": tensors["attn_bias"],
        "attn_edge_type": tensors["attn_edge_type"],
        "spatial_pos": tensors["spatial_pos"],
        "in_degree": tensors["degrees"],
        "out_degree": tensors["degrees"],
        "x": tensors["nodes"],
        "edge_input": tensors["path_edges"],
        "y": _join_labels(labels),
    }
