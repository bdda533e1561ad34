"""microsoft/Graphormer's `preprocess_item` and `collator`, computed in C++."""

import copy
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._native import C
from ..data.graphs import LABEL_FIELDS, NODE_LIMIT, Array, fields_of, first_field, read_graphs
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
from .extras import (
    AttributeBatch,
    FloatFeatures,
    Member,
    check_float_features,
    float_matrix,
    kept_fields,
    pad_nodes,
    split_floats,
)
from .sizes import with_capacity, with_sizes

__all__ = ["collator", "preprocess_item"]

_NODE_OFFSET = DIALECTS["fairseq"].node_offset
_ITEM_FIELDS = ("x", "in_degree", "attn_bias", "spatial_pos", "attn_edge_type", "edge_input")


def preprocess_item(
    item: Any,
    *,
    multi_hop_max_dist: int | None = None,
    legacy: bool = False,
    node_limit: int = NODE_LIMIT,
    float_features: FloatFeatures = None,
) -> Any:
    """A shallow copy of `item`, with the reference's tensors as attributes.

    `multi_hop_max_dist` cuts the hop axis now, which the collator would do later. `legacy=True`
    selects the older path rule. `float_features` keeps `x` in floats: "offset" adds what the
    reference adds to integers, and "raw" nothing. A mapping or networkx graph gives a namespace.
    """
    check_float_features(float_features)
    index = _index_of(item, None)
    position = int(index) if isinstance(index, int | Integral) else 0
    hops = hop_limit(multi_hop_max_dist)
    with _suggesting_floats(float_features):
        return _preprocess(item, position, hops, legacy, node_limit, float_features)


@contextmanager
def _suggesting_floats(float_features: FloatFeatures) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if float_features or not re.search(r": (x|node_feat)\[.* whole number", str(error)):
            raise
        raise ValueError(f"{error}. If the model takes floats, pass float_features=") from None


def _offset(x: Tensor, float_features: FloatFeatures) -> Tensor:
    if float_features == "raw":
        return x
    columns = torch.arange(x.shape[1], device=x.device)
    return x + (_NODE_OFFSET - PADDING_SHIFT + C.COLUMN_ROWS * columns)


def _index_of(item: Any, default: int | None) -> Any:
    return item.get("idx", default) if isinstance(item, Mapping) else getattr(item, "idx", default)


def _preprocess(
    item: Any,
    position: int,
    hops: int,
    legacy: bool,
    node_limit: int,
    float_features: FloatFeatures,
) -> Any:
    fields = fields_of(item, position)
    graph, x = split_floats(fields, position) if float_features else (fields, None)
    dense = dense_graphs(
        one_graph(graph, position, node_limit),
        position,
        _NODE_OFFSET - PADDING_SHIFT,
        hops,
        legacy=legacy,
        shifted=False,
    )
    result = copy.copy(item) if hasattr(item, "edge_index") else SimpleNamespace(**fields)
    if isinstance(result, SimpleNamespace):
        result.y = first_field(fields, LABEL_FIELDS)[1]
    tokens = len(dense.degrees) + 1
    result.x = torch.from_numpy(dense.node_rows) if x is None else _offset(x, float_features)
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
    *,
    on_the_fly_processing: bool = False,
    legacy: bool = False,
    float_features: FloatFeatures = None,
    keep: Iterable[str] = (),
    attributes: bool = False,
    sizes: bool = False,
    capacity: Capacities | None = None,
) -> dict[str, Any]:
    """The reference's batch. None and graphs over `max_node` are left out, with a warning.

    With `on_the_fly_processing` it takes raw graphs, which is faster than `preprocess_item` on
    each. `legacy` and `float_features` are as for that function. `keep` names further per-node
    fields, which are padded with zeros. `attributes=True` gives a batch for the v1.0 branch.
    `sizes=True` numbers the distinct pairs, so that an accelerated model need not do so on the GPU.
    A `capacity`, or the first of several that fits, does that too, and fixes all shapes but the
    number of graphs.
    """
    check_float_features(float_features)
    if legacy and not on_the_fly_processing:
        raise ValueError("legacy=True needs on_the_fly_processing; or pass it to preprocess_item")
    items, hops = list(items), hop_limit(multi_hop_max_dist)
    with _suggesting_floats(float_features):
        stacked = (
            _from_graphs(items, max_node, hops, legacy, float_features)
            if on_the_fly_processing
            else _from_items(items, max_node, hops, float_features)
        )
    members = [member._replace(item=items[member.position]) for member in stacked.members]
    indices = [int(_index_of(member.item, member.position)) for member in members]
    node_counts = [member.nodes for member in members]
    batch = _finish(stacked.arrays, node_counts, indices, stacked.labels, spatial_pos_max)
    if float_features:
        shift = PADDING_SHIFT if float_features == "offset" else 0
        batch["x"] = pad_nodes("x", members, [x + shift for x in stacked.floats])
    batch |= kept_fields(keep, members, batch)
    if capacity is not None:
        batch = with_capacity(batch, capacity, hops, {"idx", "y"}, -np.inf)
    elif sizes:
        batch = with_sizes(batch)
    return AttributeBatch(batch) if attributes else batch


class _Stacked(NamedTuple):
    arrays: dict[str, Array]
    members: list[Member]
    labels: dict[int, Any]
    floats: list[Tensor]
    """With `float_features`, each graph's `x` as `preprocess_item` leaves it."""


def _from_graphs(
    items: list[Any], max_node: int | None, hops: int, legacy: bool, float_features: FloatFeatures
) -> _Stacked:
    if not any(item is None for item in items):
        split = [split_floats(item, i) for i, item in enumerate(items)] if float_features else []
        listed = read_graphs([fields for fields, _ in split] or items, NODE_LIMIT)
        if max_node is None or max(listed.node_counts) <= max_node:
            return _Stacked(
                stack_graphs(listed, _NODE_OFFSET, hops, legacy),
                list(map(Member, range(len(items)), items, listed.node_counts)),
                dict(enumerate(listed.labels)),
                [_offset(x, float_features) for _, x in split],
            )
    items = [
        None if item is None else _preprocess(item, i, hops, legacy, NODE_LIMIT, float_features)
        for i, item in enumerate(items)
    ]
    return _from_items(items, max_node, hops, float_features)


def _from_items(
    items: list[Any], max_node: int | None, hops: int, float_features: FloatFeatures
) -> _Stacked:
    kept, members, labels, floats = [], [], {}, []
    for position, item in enumerate(items):
        if item is None:
            _warn_left_out(f"graph {position} is None")
            continue
        values = [getattr(item, name, None) for name in _ITEM_FIELDS]
        x = float_matrix(values[0], position) if float_features else None
        if x is not None:
            values[0] = np.zeros((len(x), 1), np.int64)
        read = read_item(position, _ITEM_FIELDS, values)
        if max_node is not None and len(read.nodes) > max_node:
            _warn_left_out(
                f"graph {position} (idx {int(_index_of(item, position))}) has {len(read.nodes)} "
                f"nodes, above max_node = {max_node}"
            )
            continue
        kept.append(read)
        members.append(Member(position, item, len(read.nodes)))
        labels[position] = getattr(item, "y", None)
        floats += [] if x is None else [x]
    return _Stacked(stack_items(kept, hops, PADDING_SHIFT), members, labels, floats)


def _warn_left_out(reason: str) -> None:
    warnings.warn(f"{reason}, and is left out of the batch", stacklevel=4)


def _finish(
    arrays: dict[str, Array],
    node_counts: list[int],
    indices: list[int],
    labels: dict[int, Any],
    spatial_pos_max: int,
) -> dict[str, Any]:
    mask_far_pairs(arrays, "fairseq", spatial_pos_max)
    for slot, nodes in zip(arrays["attn_bias"], node_counts, strict=True):
        slot[:, nodes + 1 :] = -np.inf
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
