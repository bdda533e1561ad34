"""`attention` in plain PyTorch: the kernels' oracle, and the path for devices without one."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .dropout import dropout_factors


def _equal_sized(
    q: Tensor, k: Tensor, table: Tensor, ids: Tensor, sizes: Tensor, scale: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each size: its graphs, their tokens [graphs, n], and weights [graphs, heads, n, n]."""
    ids = ids.long()
    if int(sizes.sum()) != len(q) or int(sizes.square().sum()) != len(ids):
        raise ValueError("the graphs' sizes do not match q and relation_ids")
    if len(ids) and not 0 <= ids.min() <= ids.max() < len(table):
        raise ValueError(f"relation_ids reach outside the table's {len(table)} rows")
    first_token, first_pair = sizes.cumsum(0) - sizes, sizes.square().cumsum(0) - sizes.square()
    for n in sizes.unique().tolist():
        graphs = (sizes == n).nonzero()[:, 0]
        tokens = (first_token[graphs, None] + torch.arange(n)).to(q.device)
        pairs = (first_pair[graphs, None, None] + torch.arange(n * n).view(n, n)).to(q.device)
        bias = F.embedding(ids[pairs], table).permute(0, 3, 1, 2)
        scores = torch.einsum("gihd,gjhd->ghij", q[tokens] * scale, k[tokens]) + bias
        nothing_visible = (scores == float("-inf")).all(-1, keepdim=True)
        weights = scores.masked_fill(nothing_visible, 0).softmax(-1).masked_fill(nothing_visible, 0)
        yield graphs, tokens, weights


def attention_weights(
    q: Tensor, k: Tensor, table: Tensor, ids: Tensor, sizes: Tensor, scale: float
) -> list[Tensor]:
    """Per graph, [heads, queries, keys]."""
    found: dict[int, Tensor] = {}
    for graphs, _, weights in _equal_sized(q, k, table, ids, sizes, scale):
        found.update(zip(graphs.tolist(), weights, strict=True))
    return [found[graph] for graph in range(len(sizes))]


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    ids: Tensor,
    sizes: Tensor,
    seed: Tensor | None,
    dropout_p: float,
    scale: float,
) -> Tensor:
    out = torch.zeros_like(v)
    heads = torch.arange(q.shape[1], device=q.device)[:, None, None]
    for _, tokens, weights in _equal_sized(q, k, table, ids, sizes, scale):
        if seed is not None:
            keys = torch.arange(tokens.shape[1], device=q.device)
            factors = dropout_factors(seed, tokens[:, None, :, None], heads, keys, dropout_p)
            weights = weights * factors.to(weights.dtype)
        out[tokens] = torch.einsum("ghij,gjhd->gihd", weights.to(v.dtype), v[tokens])
    return out
