"""The table of biases: spatial, edge and VNode encodings, and the distance mask."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import C
from ..dialects import PADDING_SHIFT
from .description import Rows
from .op import Op

NO_LIMIT = 2**31 - 1
VNODE_DISTANCE = C.VNODE_DISTANCE


class Table(NamedTuple):
    """The relations are a `GraphBatch`'s. For the plain form, modules may stand for `Rows`."""

    vnode: Tensor
    """[1, heads]"""
    spatial: Rows
    edges: Rows
    hop_weights: Tensor | None
    """[at least hops * heads * heads, 1], or None for a single hop."""
    distance: Tensor
    relation_edges: Tensor
    edge_rows: Tensor
    longest: int
    """A path's sum is divided by its length, or at most by this."""
    masked_from: int
    """The least distance that is masked."""


def _sum_rows(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows].sum(1)`, one column of `rows` at a time to keep the memory of one result."""
    total = table.new_zeros((rows.shape[0], table.shape[1]))
    for column in rows.unbind(1):
        total = total + F.embedding(column, table)
    return total


def _plain(i: Table) -> Tensor:
    hops = i.relation_edges.shape[1]
    edges = i.edges(i.edge_rows).mean(1)
    types, heads = edges.shape
    if i.hop_weights is None:
        path = F.embedding(i.relation_edges[:, 0], edges)
    else:
        # Each edge type meets each hop's weights once, however many relations share the two.
        weights = i.hop_weights[: hops * heads * heads].view(hops, heads, heads)
        with torch.autocast(edges.device.type, enabled=False):
            per_hop = (edges @ weights).flatten(0, 1)
        rows = i.relation_edges + torch.arange(hops, device=edges.device) * types
        path = _sum_rows(per_hop, rows) / i.distance.clamp(1, i.longest)[:, None]
    table = i.spatial(i.distance + PADDING_SHIFT) + path
    table = table.masked_fill((i.distance >= i.masked_from)[:, None], float("-inf"))
    return torch.where((i.distance == VNODE_DISTANCE)[:, None], i.vnode, table)


def _shapes(inputs: Table, keep: bool) -> list[Tensor]:
    """The table, and the rows that each relation's gradient goes to, with their factors."""
    vnode, (relations, hops) = inputs.vnode, inputs.relation_edges.shape
    out = [vnode.new_empty((relations, vnode.shape[1]))]
    if keep:
        shape = (1 + hops * inputs.edge_rows.shape[1], relations)
        out += [vnode.new_empty(shape, dtype=dtype) for dtype in (torch.int32, torch.float32)]
    return out


TABLE = Op(
    "table",
    Table,
    plain=_plain,
    shapes=_shapes,
    kernels={"triton": "ops.encodings_triton:TABLE_KERNEL"},
)
