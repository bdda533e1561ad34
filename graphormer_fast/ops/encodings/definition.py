"""The two encodings as operators: their inputs, output shapes and reference implementations."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._native import C
from ...dialects import PADDING_SHIFT
from ..description import EmbeddingWeights, OpaqueModule
from ..op import Op

NO_LIMIT = 2**31 - 1
VNODE_DISTANCE = C.VNODE_DISTANCE


class Embedding(NamedTuple):
    """The token embeddings, [tokens, width]: atom and centrality encodings, and each graph's VNode.

    The index tensors are a `GraphBatch`'s. The reference also takes an `OpaqueModule` in place of
    a table.
    """

    vnode: Tensor
    """[1, width]"""
    atoms: EmbeddingWeights
    in_degrees: EmbeddingWeights
    out_degrees: EmbeddingWeights
    node_rows: Tensor
    in_degree_rows: Tensor
    out_degree_rows: Tensor
    node_tokens: Tensor
    vnode_tokens: Tensor


def _look_up(table: EmbeddingWeights | OpaqueModule, rows: Tensor) -> Tensor:
    if isinstance(table, OpaqueModule):
        return table.module(rows)
    return F.embedding(rows, table.weight, None if table.padding < 0 else table.padding)


def _tokens(inputs: Embedding) -> int:
    return inputs.node_tokens.shape[0] + inputs.vnode_tokens.shape[0]


def _embed(i: Embedding) -> Tensor:
    nodes = _look_up(i.atoms, i.node_rows).sum(1) + _look_up(i.in_degrees, i.in_degree_rows)
    nodes = nodes + _look_up(i.out_degrees, i.out_degree_rows)
    # CUDA's autocast sums in fp32, whatever the weights' dtype.
    return i.vnode.expand(_tokens(i), -1).index_copy(0, i.node_tokens, nodes.to(i.vnode.dtype))


def _embedding_shapes(inputs: Embedding, save: bool) -> list[Tensor]:
    """The embeddings and, with `save`, the table rows that each token's gradient goes to."""
    vnode, tokens = inputs.vnode, _tokens(inputs)
    out = [vnode.new_empty((tokens, vnode.shape[1]))]
    if save:
        out.append(vnode.new_empty((inputs.node_rows.shape[1] + 2, tokens), dtype=torch.int32))
    return out


class BiasTable(NamedTuple):
    """The bias table, [relations, heads]: spatial, edge and VNode encodings, and the distance mask.

    The index tensors are a `GraphBatch`'s. The reference also takes an `OpaqueModule` in place of
    a table.
    """

    vnode: Tensor
    """[1, heads]"""
    spatial: EmbeddingWeights
    edges: EmbeddingWeights
    hop_weights: Tensor | None
    """[at least hops * heads * heads, 1], or None for a single hop."""
    distance: Tensor
    relation_edges: Tensor
    edge_rows: Tensor
    longest: int
    """A path's sum is divided by its length, clamped to this value."""
    masked_from: int
    """The smallest distance that is masked."""


def _sum_rows(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows].sum(1)`, one column of `rows` at a time so as not to materialise
    `table[rows]`."""
    total = table.new_zeros((rows.shape[0], table.shape[1]))
    for column in rows.unbind(1):
        total = total + F.embedding(column, table)
    return total


def _tabulate(i: BiasTable) -> Tensor:
    hops = i.relation_edges.shape[1]
    edges = _look_up(i.edges, i.edge_rows).mean(1)
    types, heads = edges.shape
    if i.hop_weights is None:
        path = F.embedding(i.relation_edges[:, 0], edges)
    else:
        # Multiply once per edge type and hop, however many relations share the two.
        weights = i.hop_weights[: hops * heads * heads].view(hops, heads, heads)
        with torch.autocast(edges.device.type, enabled=False):
            per_hop = (edges @ weights).flatten(0, 1)
        rows = i.relation_edges + torch.arange(hops, device=edges.device) * types
        path = _sum_rows(per_hop, rows) / i.distance.clamp(1, i.longest)[:, None]
    table = _look_up(i.spatial, i.distance + PADDING_SHIFT) + path
    table = table.masked_fill((i.distance >= i.masked_from)[:, None], float("-inf"))
    return torch.where((i.distance == VNODE_DISTANCE)[:, None], i.vnode, table)


def _table_shapes(inputs: BiasTable, save: bool) -> list[Tensor]:
    """The table and, with `save`, the rows that each relation's gradient goes to, and their
    factors."""
    vnode, (relations, hops) = inputs.vnode, inputs.relation_edges.shape
    out = [vnode.new_empty((relations, vnode.shape[1]))]
    if save:
        shape = (1 + hops * inputs.edge_rows.shape[1], relations)
        out += [vnode.new_empty(shape, dtype=dtype) for dtype in (torch.int32, torch.float32)]
    return out


EMBEDDING = Op("embedding", Embedding, reference=_embed, shapes=_embedding_shapes)
BIAS_TABLE = Op("table", BiasTable, reference=_tabulate, shapes=_table_shapes)
