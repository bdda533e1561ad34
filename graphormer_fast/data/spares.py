"""Pads a batch to a capacity, with spare graphs and spare nodes that no real token attends to."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from ..batch import GraphBatch
from ..dialects import BUILT_IN_EDGE_ROWS
from ..limits import CapacityLimits
from ..losses import IGNORE_INDEX
from .graphs import Array

Capacities = CapacityLimits | Sequence[CapacityLimits]


def distinct_token_pairs(nodes: Array) -> int:
    """The number of pairs of two different tokens, in graphs with these numbers of nodes."""
    return int(nodes @ (nodes + 1))


def shortfall(capacity: CapacityLimits, batch: GraphBatch) -> str:
    """Why a batch does not fit a capacity, or the empty string if it does."""
    nodes = batch.sizes.numpy() - 1
    if nodes.max() > capacity.largest:
        return (
            f"graph {nodes.argmax()}: it has {nodes.max()} nodes, but the capacity's largest "
            f"graph has {capacity.largest}"
        )
    types, columns = batch.edge_rows.shape
    if types > len(BUILT_IN_EDGE_ROWS) and columns != capacity.edge_columns:
        return f"edge_feat has {columns} columns, but the capacity has {capacity.edge_columns}"
    needs = {
        "graphs": batch.num_graphs,
        "nodes": batch.num_nodes,
        # Every token, real or spare, also forms one pair with itself.
        "pairs": distinct_token_pairs(nodes) + capacity.nodes + capacity.graphs,
        "relations": batch.num_relations,
        "edge_types": types,
    }
    for name, need in needs.items():
        if need > (most := getattr(capacity, name)):
            return f"the batch needs {name} = {need}, but the capacity has {most}"
    return ""


def _pad_rows(x: Tensor, rows: int, value: float = 0) -> Tensor:
    return torch.cat([x, x.new_full((rows - x.shape[0], *x.shape[1:]), value)])


def _missing_label(y: Tensor) -> float:
    """A spare graph's label. An ordinary number would distort a metric unnoticed."""
    return float("nan") if y.is_floating_point() else IGNORE_INDEX * y.is_signed()


def _first_fitting(batch: GraphBatch, given: Capacities) -> CapacityLimits:
    choices = given if isinstance(given, Sequence) else [given]
    if not choices or not all(isinstance(choice, CapacityLimits) for choice in choices):
        raise TypeError(f"capacity must be a Capacity or a list of them, not {given!r}")
    for choice in choices:
        if not (reason := shortfall(choice, batch)):
            return choice
    raise ValueError(f"{reason}; Capacity.fit gives one that holds any batch of a set of graphs")


def pad_to_capacity(batch: GraphBatch, capacities: Capacities) -> GraphBatch:
    """The real graphs' tokens keep their places. Spare VNodes follow, and then spare nodes."""
    capacity = _first_fitting(batch, capacities)
    graphs, nodes, relations = capacity.graphs, capacity.nodes, capacity.relations
    layout = batch.layout.with_spares(graphs, graphs + nodes, capacity.pairs, capacity.largest + 1)
    layout = layout.with_ids(layout.ids.to(torch.int32 if relations > 2**16 else torch.uint16))
    spare = torch.arange(batch.num_tokens, graphs + nodes, device="cpu")
    spare_graphs = graphs - batch.num_graphs
    edge_rows = batch.edge_rows
    if edge_rows.shape[1] != capacity.edge_columns:  # the batch has no edges
        edge_rows = edge_rows[:, :1].expand(-1, capacity.edge_columns)
    return dataclasses.replace(
        batch,
        layout=layout,
        capacity=capacity,
        graph_mask=torch.arange(graphs, device="cpu") < batch.num_graphs,
        vnode_tokens=torch.cat([batch.vnode_tokens, spare[:spare_graphs]]),
        node_tokens=torch.cat([batch.node_tokens, spare[spare_graphs:]]),
        y=None if batch.y is None else _pad_rows(batch.y, graphs, _missing_label(batch.y)),
        node_data={name: _pad_rows(x, nodes) for name, x in batch.node_data.items()},
        node_rows=_pad_rows(batch.node_rows, nodes),
        in_degree_rows=_pad_rows(batch.in_degree_rows, nodes),
        out_degree_rows=_pad_rows(batch.out_degree_rows, nodes),
        edge_rows=_pad_rows(edge_rows, capacity.edge_types),
        relation_distance=_pad_rows(batch.relation_distance, relations),
        relation_edges=_pad_rows(batch.relation_edges, relations),
    )
