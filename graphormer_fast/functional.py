"""Computes the token embeddings and the bias table from the modules that hold their weights."""

from typing import Any

import torch
from torch import Tensor

from .batch import GraphBatch
from .ops.chooser import Route, choose
from .ops.description import describe_embedding
from .ops.encodings import triton
from .ops.encodings.definition import BIAS_TABLE, EMBEDDING, NO_LIMIT, BiasTable, Embedding


def _lookups(module: Any, *names: str) -> list[Any]:
    return [describe_embedding(getattr(module, name)) for name in names]


def _choose(
    backend: str,
    trial: Any,
    vnode: Tensor,
    lookups: list[Any],
    items: int,
    features: int,
    hop_weights: Tensor | None = None,
) -> Route:
    """Only Triton has kernels for the encodings."""
    route = choose(backend, vnode, hop_weights)
    if route.name != "triton":
        return Route("reference", route.reason)
    reason = triton.obstacle(backend, trial, vnode, lookups, items, features, hop_weights)
    return Route("reference", reason) if reason else route


def embedding_route(
    module: Any, backend: str, tokens: int = 1, features: int = 9
) -> tuple[Route, list[Any]]:
    """The route, and the weights that `Embedding` starts with. The defaults describe small
    molecules."""
    lookups = _lookups(module, "atom_encoder", "in_degree_encoder", "out_degree_encoder")
    vnode = module.graph_token.weight
    route = _choose(backend, triton.embedding_trial, vnode, lookups, tokens, features)
    return route, [vnode, *lookups]


def table_route(
    module: Any, backend: str, relations: int = 1, features: int = 3
) -> tuple[Route, list[Any]]:
    """The route, and the weights that `BiasTable` starts with. The defaults describe small
    molecules."""
    lookups = _lookups(module, "spatial_pos_encoder", "edge_encoder")
    hop_weights = module.edge_dis_encoder.weight if module.edge_type == "multi_hop" else None
    vnode = module.graph_token_virtual_distance.weight
    route = _choose(backend, triton.table_trial, vnode, lookups, relations, features, hop_weights)
    return route, [vnode, *lookups, hop_weights]


def embed_tokens(module: Any, batch: GraphBatch, perturb: Tensor | None, backend: str) -> Tensor:
    """[tokens, width]: atom and centrality encodings, and each graph's VNode."""
    route, tables = embedding_route(module, backend, batch.num_tokens, batch.node_rows.shape[1])
    rows = batch.node_rows, batch.in_degree_rows, batch.out_degree_rows
    fields: list[Any] = [*tables, *rows, batch.node_tokens, batch.vnode_tokens]
    tokens = EMBEDDING(Embedding(*fields), route.name)
    if perturb is None:
        return tokens
    shape = [batch.num_nodes, tokens.shape[1]]
    if list(perturb.shape) != shape:
        raise ValueError(f"perturb must be [nodes, width] = {shape}, not {list(perturb.shape)}")
    return tokens.index_add(0, batch.node_tokens, perturb.to(tokens.dtype))


def relation_table(module: Any, batch: GraphBatch, masked_from: int, backend: str) -> Tensor:
    """The bias table, [relations, heads], with `-inf` for distances from `masked_from` on."""
    for name in ("edge_encoder", "spatial_pos_encoder"):
        if getattr(getattr(module, name), "scale_grad_by_freq", False) and torch.is_grad_enabled():
            raise ValueError(
                f"{name} has scale_grad_by_freq, which needs a lookup per pair, but pairs of one "
                "relation share theirs; switch it off, or use graphormer_fast.reference"
            )
    route, tables = table_route(module, backend, batch.num_relations, batch.edge_rows.shape[1])
    vnode, spatial, edges, hop_weights = tables
    paths = batch.relation_edges[:, :1] if hop_weights is None else batch.relation_edges
    if hop_weights is not None and hop_weights.numel() < paths.shape[1] * vnode.shape[1] ** 2:
        raise ValueError(f"edge_dis_encoder has no weights for {paths.shape[1]} hops")
    inputs = BiasTable(
        vnode=vnode,
        spatial=spatial,
        edges=edges,
        hop_weights=hop_weights,
        distance=batch.relation_distance,
        relation_edges=paths,
        edge_rows=batch.edge_rows,
        longest=module.multi_hop_max_dist if module.multi_hop_max_dist > 0 else NO_LIMIT,
        masked_from=min(masked_from, NO_LIMIT),
    )
    return BIAS_TABLE(inputs, route.name)
