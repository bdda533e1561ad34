"""transformers' `preprocess_item` and `GraphormerDataCollator`, computed in C++."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..data.graphs import (
    EDGE_FIELDS,
    LABEL_FIELDS,
    NODE_FIELDS,
    NODE_LIMIT,
    Array,
    fields_of,
    first_field,
    read_graphs,
    stack_labels,
)
from ..data.spares import Capacities
from ..dialects import DIALECTS, PADDING_SHIFT
from .dense import (
    dense_graphs,
    hop_limit,
    mask_far_pairs,
    one_graph,
    read_item,
    stack_graphs,
    stack_items,
)
from .extras import Member, kept_fields
from .sizes import with_capacity, with_sizes

__all__ = ["GraphormerDataCollator", "preprocess_item"]

_NODE_OFFSET = DIALECTS["hf"].node_offset
_ITEM_FIELDS = (
    "input_nodes",
    "in_degree",
    "attn_bias",
    "spatial_pos",
    "attn_edge_type",
    "input_edges",
)


def preprocess_item(
    item: Any,
    keep_features: bool = True,
    *,
    multi_hop_max_dist: int | None = None,
    node_limit: int = NODE_LIMIT,
) -> dict[str, Any]:
    """A new dict with the item's entries and transformers' arrays.

    `multi_hop_max_dist` caps the hop axis. The model's own value leaves its results unchanged.
    """
    result = dict(fields_of(item, 0))
    fields = result
    if not keep_features:
        fields = result | dict.fromkeys(NODE_FIELDS + EDGE_FIELDS)
        if fields.get("num_nodes") is None:
            fields["num_nodes"] = one_graph(result, 0, node_limit).node_counts[0]
    graph, hops = one_graph(fields, 0, node_limit), hop_limit(multi_hop_max_dist)
    dense = dense_graphs(graph, 0, _NODE_OFFSET, hops, shifted=True, narrow=True)
    tokens = len(dense.degrees) + 1
    result["input_nodes"] = dense.node_rows
    result["attn_bias"] = np.zeros((tokens, tokens), np.float32)
    result["attn_edge_type"] = dense.attn_edge_type[0]
    result["spatial_pos"] = dense.spatial_pos[0]
    result["in_degree"] = result["out_degree"] = dense.degrees + PADDING_SHIFT
    result["input_edges"] = dense.path_edges[0]
    if (labels := first_field(result, LABEL_FIELDS)[1]) is not None:
        result["labels"] = labels
    return result


class GraphormerDataCollator:
    """Pads preprocessed items, or with `on_the_fly_processing` raw graphs, which is faster.

    `multi_hop_max_dist` caps the hop axis. The model's own value leaves its results unchanged.
    `keep` names further per-node fields, which are padded with zeros. `sizes=True` numbers the
    distinct pairs, so that an accelerated model need not do so on the GPU. A `capacity`, or the
    first of several that fits, does that too, and fixes all shapes but the number of graphs.
    """

    # For a collator that was pickled without them.
    keep: Sequence[str] = ()
    sizes = False
    capacity: Capacities | None = None

    def __init__(
        self,
        spatial_pos_max: int = 20,
        on_the_fly_processing: bool = False,
        *,
        multi_hop_max_dist: int | None = None,
        node_limit: int = NODE_LIMIT,
        keep: Sequence[str] = (),
        sizes: bool = False,
        capacity: Capacities | None = None,
    ) -> None:
        hop_limit(multi_hop_max_dist)
        if capacity is not None and multi_hop_max_dist is None:
            raise ValueError(
                "a capacity fixes the hop axis, so pass the model's multi_hop_max_dist"
            )
        self.spatial_pos_max = spatial_pos_max
        self.on_the_fly_processing = on_the_fly_processing
        self.multi_hop_max_dist = multi_hop_max_dist
        self.node_limit = node_limit
        self.keep = keep
        self.sizes = sizes
        self.capacity = capacity

    def __call__(self, features: Sequence[Any]) -> dict[str, Any]:
        stack = self._from_graphs if self.on_the_fly_processing else self._from_items
        hops = hop_limit(self.multi_hop_max_dist)
        arrays, labels = stack(features, hops)
        mask_far_pairs(arrays, "hf", self.spatial_pos_max)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        batch = {
            "attn_bias": tensors["attn_bias"],
            "attn_edge_type": tensors["attn_edge_type"],
            "spatial_pos": tensors["spatial_pos"],
            "in_degree": tensors["degrees"],
            "input_nodes": tensors["nodes"],
            "input_edges": tensors["path_edges"],
            "out_degree": tensors["degrees"],
        }
        if any(label is not None for label in labels):
            y = stack_labels(labels)
            batch["labels"] = torch.from_numpy(y[:, 0] if y.shape[1] == 1 else y)
        if self.keep:
            node_counts = np.count_nonzero(arrays["degrees"], axis=1).tolist()
            graphs = features.to_data_list() if hasattr(features, "to_data_list") else features
            members = list(map(Member, range(len(node_counts)), graphs, node_counts))
            batch |= kept_fields(self.keep, members, batch)
        if self.capacity is not None:
            return with_capacity(batch, self.capacity, hops, {"labels"}, 0.0)
        return with_sizes(batch) if self.sizes else batch

    def _from_items(self, items: Sequence[Any], hops: int) -> tuple[dict[str, Array], list[Any]]:
        fields = [item if isinstance(item, dict | Mapping) else vars(item) for item in items]
        read = [
            read_item(position, _ITEM_FIELDS, list(map(item.get, _ITEM_FIELDS)))
            for position, item in enumerate(fields)
        ]
        return stack_items(read, hops, 0), [first_field(item, LABEL_FIELDS)[1] for item in fields]

    def _from_graphs(self, graphs: Sequence[Any], hops: int) -> tuple[dict[str, Array], list[Any]]:
        listed = read_graphs(graphs, self.node_limit)
        return stack_graphs(listed, _NODE_OFFSET, hops), listed.labels
