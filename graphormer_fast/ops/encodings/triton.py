"""The token embeddings and the bias table in Triton: one launch each, deterministic gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dialects import PADDING_SHIFT
from .. import first_use
from ..description import EmbeddingWeights, OpaqueModule
from ..trials import TOKENS, RandomInputs, Trial
from .definition import BIAS_TABLE, EMBEDDING, NO_LIMIT, VNODE_DISTANCE, BiasTable, Embedding

# Each program of the gradient scans all tokens or relations. Above this, torch's sort is better.
MAX_LOOKUPS = 1 << 16

_TOKENS, _COLUMNS = 8, 128
_RELATIONS = 16


def _contiguous(*tensors: Any) -> list[Any]:
    return [x if x is None else x.contiguous() for x in tensors]


def _embed(i: Embedding, save: bool) -> Sequence[Tensor]:
    from ...kernels.encodings import embedding

    outputs = EMBEDDING.shapes(i, save)
    tokens, width = outputs[0].shape
    tables = i.atoms, i.in_degrees, i.out_degrees
    weights, paddings = [x.weight for x in tables], [x.padding for x in tables]
    with torch.cuda.device_of(i.vnode):
        embedding.embed_tokens[-(-tokens // _TOKENS), -(-width // _COLUMNS)](
            *_contiguous(*weights, i.vnode, i.node_rows, i.in_degree_rows, i.out_degree_rows),
            *_contiguous(i.node_tokens, i.vnode_tokens),
            outputs[0],
            outputs[1] if save else None,
            i.node_tokens.shape[0],
            tokens,
            *(weight.shape[0] for weight in weights),
            *paddings,
            i.node_rows.shape[1],
            width,
            _TOKENS,
            _COLUMNS,
            enable_fp_fusion=True,
        )
    return outputs


def _embed_backward(
    i: Embedding, outputs: Sequence[Any], grad_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    from ...kernels.encodings.row_sums import sum_by_row

    names = ("atoms.weight", "in_degrees.weight", "out_degrees.weight", "vnode")
    sizes = [x.weight.shape[0] for x in (i.atoms, i.in_degrees, i.out_degrees)] + [1]
    with torch.cuda.device_of(grad_out):
        joined = sum_by_row(grad_out, outputs[1], None, sum(sizes), i.vnode.dtype)
    return dict(zip(names, joined.split(sizes), strict=True))


def _tabulate(i: BiasTable, save: bool) -> Sequence[Tensor]:
    from ...kernels.encodings import table

    outputs = BIAS_TABLE.shapes(i, save)
    relations, heads = outputs[0].shape
    lanes = 16 if heads <= 16 else 32
    spatial, edges = i.spatial.weight, i.edges.weight
    longest = 1 if i.hop_weights is None else i.longest
    with torch.cuda.device_of(i.vnode):
        table.relation_table[-(-relations // _RELATIONS), -(-heads // lanes)](
            *_contiguous(spatial, i.vnode, edges, i.hop_weights),
            *_contiguous(i.distance, i.relation_edges, i.edge_rows),
            outputs[0],
            *(outputs[1:] or (None, None)),
            *i.relation_edges.shape,
            i.masked_from,
            longest,
            spatial.shape[0],
            i.spatial.padding,
            edges.shape[0],
            VNODE_DISTANCE,
            PADDING_SHIFT,
            i.edge_rows.shape[1],
            heads,
            _RELATIONS,
            lanes,
            num_stages=1,
            enable_fp_fusion=True,
        )
    return outputs


def _tabulate_backward(
    i: BiasTable, outputs: Sequence[Any], grad_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    from ...kernels.encodings.row_sums import sum_by_row

    edges, dtype = i.edges.weight, i.vnode.dtype
    (rows, heads), hops = edges.shape, i.relation_edges.shape[1]
    sizes = [i.spatial.weight.shape[0], 1, hops * rows]
    with torch.cuda.device_of(grad_out):
        joined = sum_by_row(grad_out, outputs[1], outputs[2], sum(sizes), torch.float32)
    grad_spatial, grad_vnode, grad_edges = joined.split(sizes)
    found = {"spatial.weight": grad_spatial, "vnode": grad_vnode}
    if i.hop_weights is not None:
        # So far, these are the gradients of `edges @ weights[hop]` for each hop.
        per_hop, shape = grad_edges.view(hops, rows, heads), (hops, heads, heads)
        weights = i.hop_weights[: hops * heads * heads].reshape(shape).float()
        found["hop_weights"] = joined.new_zeros(i.hop_weights.shape)
        used = found["hop_weights"][: weights.numel()].view(shape)
        torch.bmm(edges.float().T.expand(hops, -1, -1), per_hop, out=used)
        grad_edges = torch.bmm(per_hop, weights.mT, out=torch.empty_like(per_hop)).sum(0)
    if i.edges.padding >= 0:
        grad_edges[i.edges.padding].zero_()
    found["edges.weight"] = grad_edges
    return {name: found[name].to(dtype) for name in needs}


EMBEDDING.register("triton", _embed, _embed_backward)
BIAS_TABLE.register("triton", _tabulate, _tabulate_backward)


def obstacle(
    backend: str,
    trial: Trial,
    vnode: Tensor,
    lookups: list[Any],
    items: int,
    features: int,
    hop_weights: Tensor | None,
) -> str:
    """Says why the kernels cannot encode `items` tokens or relations, or returns "".

    `vnode` is [1, width], `lookups` are the described tables, and an atom or edge has `features`.
    """
    for part in lookups:
        if type(part) is OpaqueModule:
            return f"a table {part.reason}"
        if (part.weight.shape[1:], vnode.shape[0]) != (vnode.shape[1:], 1):
            return "the tables differ in width"
    tables = [vnode, *[part.weight for part in lookups]]
    tables += [] if hop_weights is None else [hop_weights]
    for x in tables:
        if x.dtype is not vnode.dtype or x.device != vnode.device:
            return "the tables differ in dtype or device"
    if items > MAX_LOOKUPS and torch.is_grad_enabled():
        return f"the kernel for the gradient takes up to {MAX_LOOKUPS} rows"
    variant = (*first_use.variant_of(tables), features, hop_weights is not None)
    return first_use.obstacle(backend, trial, vnode.device, *variant)


_TRIAL_ROWS = 20


def _trial_tables(
    source: RandomInputs, count: int, dtype: torch.dtype, width: int, grad: bool
) -> Any:
    """A VNode's row, and `count` embedding tables."""
    vnode, *weights = (
        source.floats(rows, width, dtype=dtype, grad=grad) for rows in [1] + [_TRIAL_ROWS] * count
    )
    return vnode, *[EmbeddingWeights(weight, 0) for weight in weights]


def embedding_trial(
    source: RandomInputs, dtype: torch.dtype, width: int, grad: bool, features: int, _: bool
) -> tuple[Any, Embedding]:
    tables, nodes = _trial_tables(source, 3, dtype, width, grad), TOKENS - 2
    rows = [source.integers(_TRIAL_ROWS, nodes, *rest) for rest in ((features,), (), ())]
    tokens = torch.arange(TOKENS, device=rows[0].device).roll(7)
    return EMBEDDING, Embedding._make((*tables, *rows, tokens[2:].clone(), tokens[:2]))


def table_trial(
    source: RandomInputs, dtype: torch.dtype, heads: int, grad: bool, features: int, multi_hop: bool
) -> tuple[Any, BiasTable]:
    hops, types = 2 if multi_hop else 1, 5
    weights = source.floats(hops * heads**2, 1, dtype=dtype, grad=grad, std=heads**-0.5)
    vnode, spatial, edges = _trial_tables(source, 2, dtype, heads, grad)
    return BIAS_TABLE, BiasTable(
        vnode,
        spatial,
        edges,
        hop_weights=weights if multi_hop else None,
        distance=source.integers(6, TOKENS) + VNODE_DISTANCE,
        relation_edges=source.integers(types, TOKENS, hops),
        edge_rows=source.integers(_TRIAL_ROWS, types, features),
        longest=hops,
        masked_from=NO_LIMIT,
    )
