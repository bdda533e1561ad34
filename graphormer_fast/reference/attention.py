"""The reference implementation of `attention`, which also runs where no kernel can."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout import as_list
from .dropout import dropout_factors


def _equal_sized(sizes: Tensor, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """For each size n, its graphs' tokens [graphs, n] and pairs [graphs, n, n]."""
    starts: dict[int, list[tuple[int, int]]] = {}
    token = pair = 0
    for n in as_list(sizes):
        starts.setdefault(n, []).append((token, pair))
        token, pair = token + n, pair + n * n
    for n, graphs in starts.items():
        first = torch.tensor(graphs, device=device)
        places = torch.arange(n * n, device=device).view(n, n)
        yield first[:, :1] + places.flatten()[:n], first[:, 1, None, None] + places


def _in_order(parts: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Scatters (indices, values) parts into one tensor. Together, the indices are a permutation."""
    order = torch.cat([places.flatten() for places, _ in parts]).argsort()
    return torch.cat([values.flatten(0, places.dim() - 1) for places, values in parts])[order]


def _check(q: Tensor, table: Tensor, ids: Tensor, sizes: Tensor) -> None:
    counts = as_list(sizes)
    if sum(counts) != len(q) or sum(n * n for n in counts) > len(ids):
        raise ValueError("the graphs' sizes do not match q and relation_ids")
    # On other devices this check would synchronize, and the lookup has a check of its own.
    if ids.is_cpu and len(ids) and not 0 <= ids.min() <= ids.max() < len(table):
        raise ValueError(f"relation_ids reach outside the table's {len(table)} rows")


def softmax_weights(
    q: Tensor, k: Tensor, bias: Tensor, score_factor: Tensor | None = None
) -> Tensor:
    """Softmax weights [graphs, heads, n, n], from q and k [graphs, n, heads, dim], with a bias and
    a factor of the weights' shape. A query whose keys are all masked gets zeros."""
    products = torch.einsum("gihd,gjhd->ghij", q, k)
    scores = (products if score_factor is None else products * score_factor) + bias
    nothing_visible = (scores == float("-inf")).all(-1, keepdim=True)
    return scores.masked_fill(nothing_visible, 0).softmax(-1).masked_fill(nothing_visible, 0)


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    """[graphs, heads, n, n], from a table [relations, heads] and ids [graphs, n, n]."""
    return F.embedding(ids, table).permute(0, 3, 1, 2)


def weighted_sums(weights: Tensor, v: Tensor) -> Tensor:
    """`weights` is [graphs, heads, n, n]; v and the result are [graphs, n, heads, dim]."""
    return torch.einsum("ghij,gjhd->gihd", weights.to(v.dtype), v)


def pair_weights(q: Tensor, k: Tensor, table: Tensor, ids: Tensor, sizes: Tensor) -> Tensor:
    """The attention weights, [pairs, heads], for a q that is already scaled."""
    ids = ids.long()
    _check(q, table, ids, sizes)
    parts = []
    for tokens, pairs in _equal_sized(sizes, q.device):
        weights = softmax_weights(q[tokens], k[tokens], look_up(table, ids[pairs]))
        parts.append((pairs, weights.permute(0, 2, 3, 1)))
    return _in_order(parts)


def mix_values(weights: Tensor, v: Tensor, sizes: Tensor) -> Tensor:
    """The weighted sums of v, [tokens, heads, dim], for the weights from `pair_weights`."""
    return _in_order(
        [
            (tokens, weighted_sums(weights[pairs].permute(0, 3, 1, 2), v[tokens]))
            for tokens, pairs in _equal_sized(sizes, v.device)
        ]
    )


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
    score_factor: Tensor | None = None,
    weight_factor: Tensor | None = None,
) -> Tensor:
    """q, k, v and the result are [tokens, heads, dim]. The table and the factors are
    [relations, heads], and `ids` [pairs] names each pair's row in them."""
    ids = ids.long()
    _check(q, table, ids, sizes)
    heads = torch.arange(q.shape[1], device=q.device)[:, None, None]
    parts = []
    for tokens, pairs in _equal_sized(sizes, q.device):
        rows = ids[pairs]
        factor = None if score_factor is None else look_up(score_factor, rows)
        weights = softmax_weights(q[tokens] * scale, k[tokens], look_up(table, rows), factor)
        if weight_factor is not None:
            weights = weights * look_up(weight_factor, rows)
        if seed is not None:
            keys = torch.arange(tokens.shape[1], device=q.device)
            factors = dropout_factors(seed, tokens[:, None, :, None], heads, keys, dropout_p)
            weights = weights * factors.to(weights.dtype)
        parts.append((tokens, weighted_sums(weights, v[tokens])))
    return _in_order(parts) if parts else v * 0
