"""What `sizes=True` and `capacity=` add to a host's batch: numbered pairs and fixed shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import C
from ..data.spares import Capacities
from ..limits import CapacityLimits

PAIR_FIELDS = ("attn_bias", "spatial_pos", "attn_edge_type", "edge_input", "input_edges")
# A capacity counts one relation for the VNode and none for padding. A padded batch has three for
# the VNode, one for the VNode with a padded key, and two for other padding: masked and not. It
# also tells self-loops apart, which takes at most one more for each edge type.
_PADDED_RELATIONS = 5


@dataclass(repr=False)
class Sizes:
    """A batch's entry that stays on the CPU while the tensors move."""

    nodes: tuple[int, ...]
    relations: int
    """At least the number of distinct pairs in `PAIR_FIELDS`, the VNode's and the padding's too."""

    def to(self, *args: Any, **kwargs: Any) -> "Sizes":
        return self

    cuda = cpu = pin_memory = to


def with_sizes(batch: dict[str, Any]) -> dict[str, Any]:
    """Adds `sizes`, and `relation_ids` [graphs, tokens, tokens], which only equal pairs share.

    The ids are a tensor of the batch, so that they are moved, split and reordered with the others.
    """
    if taken := batch.keys() & {"sizes", "relation_ids"}:
        raise ValueError(f"keep: the batch has its own {min(taken)!r}; give the field another name")
    bias, among_nodes = batch["attn_bias"].numpy(), batch["spatial_pos"]
    fields = [batch[name].numpy() for name in PAIR_FIELDS[1:] if name in batch]
    rows = np.concatenate([x.reshape(among_nodes.numel(), -1) for x in fields], 1)
    keys = np.full((*bias.shape, 2), -1, np.int64)
    keys[:, 1:, 1:, 0] = C.intern_rows(rows)[0].reshape(among_nodes.shape)
    keys[:, 0, 1:, 0], keys[:, 1:, 0, 0], keys[..., 1] = -2, -3, bias.view(np.int32)
    ids, examples = C.intern_rows(keys.reshape(-1, 2))
    sizes = Sizes(tuple(batch["in_degree"].count_nonzero(1).tolist()), len(examples))
    return batch | {"relation_ids": torch.from_numpy(ids).view(bias.shape), "sizes": sizes}


def with_capacity(
    batch: dict[str, Any], capacities: Capacities, hops: int, per_graph: set[str], padded_key: float
) -> dict[str, Any]:
    """`with_sizes`, in the shapes of the first capacity that holds the batch. It adds no graphs.

    The fields `per_graph` have no axis of nodes. `padded_key` is `attn_bias` in padded columns.
    """
    choices = capacities if isinstance(capacities, Sequence) else [capacities]
    if not choices or not all(isinstance(choice, CapacityLimits) for choice in choices):
        raise TypeError(f"capacity must be a Capacity or a list of them, not {capacities!r}")
    nodes, edges = batch["in_degree"].count_nonzero(1), batch["attn_edge_type"]
    for choice in choices:
        if nodes.max() > choice.largest:
            reason = (
                f"graph {nodes.argmax()}: it has {nodes.max()} nodes, but the capacity's largest "
                f"graph has {choice.largest}"
            )
        elif len(nodes) > choice.graphs:
            reason = f"the batch needs graphs = {len(nodes)}, but the capacity has {choice.graphs}"
        elif (columns := edges.shape[3]) != choice.edge_columns and edges.any():
            reason = f"edge_feat has {columns} columns, but the capacity has {choice.edge_columns}"
        else:
            padded = with_sizes(_pad(batch, choice, hops, per_graph, padded_key))
            further = _PADDED_RELATIONS + choice.edge_types
            if (need := padded["sizes"].relations - further) <= choice.relations:
                padded["sizes"].relations = choice.relations + further
                return padded
            reason = (
                f"the batch needs relations = {need}, but the capacity has {choice.relations}; fit "
                f"it with a multi-hop config that has the collator's multi_hop_max_dist, {hops}"
            )
    raise ValueError(reason)


def _pad(
    batch: dict[str, Any],
    capacity: CapacityLimits,
    hops: int,
    per_graph: set[str],
    padded_key: float,
) -> dict[str, Any]:
    nodes, columns, padded = capacity.largest, capacity.edge_columns, dict(batch)
    paths = nodes, nodes, hops, columns
    shapes = (nodes + 1, nodes + 1), (nodes, nodes), (nodes, nodes, columns), paths, paths
    by_name = dict(zip(PAIR_FIELDS, shapes, strict=True))
    for name, x in batch.items():
        if isinstance(x, Tensor) and name not in per_graph:
            shape = by_name.get(name, (nodes, *x.shape[2:]))
            ends = [(0, new - old) for new, old in zip(shape, x.shape[1:], strict=True)]
            padded[name] = F.pad(x, sum(ends[::-1], ()))
    padded["attn_bias"][:, :, 1:].masked_fill_(padded["in_degree"][:, None] == 0, padded_key)
    return padded
