"""Attention through torch's SDPA on padded graphs, for devices on which our kernels cannot run.

All shapes follow from the layout's shapes, and nothing synchronizes, so this route can be compiled
and captured in a CUDA graph. Its dropout draws other masks than the kernels do. SDPA takes no
factors, so with those the softmax is spelled out.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layout import PAIR
from ...reference.attention import look_up, softmax_weights, weighted_sums
from .definition import Attention

# The memory-efficient kernel takes multiples of this as head dims.
_DIM_STEP = 8


def _sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float, scale: float) -> Tensor:
    """q, k, v and the result are [graphs, n, heads, dim], and `bias` is [graphs, heads, n, n]."""
    # SDPA's kernels disagree on a query whose keys are all masked.
    all_masked = (bias == float("-inf")).all(-1, keepdim=True)
    bias = bias.masked_fill(all_masked, 0).contiguous()
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, bias, dropout, scale=scale)
    return out.masked_fill(all_masked, 0).transpose(1, 2)


def padded_attention(inputs: Attention) -> Tensor:
    """The result is [tokens, heads, dim]."""
    q, k, v, table, layout, _, dropout, scale, score_factor, weight_factor = inputs
    tokens, _, dim = q.shape
    if not tokens:
        return v * 0
    first_token, size, first_pair = (x[:, None] for x in layout.graph_spans())
    places = torch.arange(layout.padded.shape[1], device=q.device)
    real = places < size
    # Padding reads and writes one extra row, so that a NaN in one graph cannot reach another.
    rows = torch.where(real, first_token + places, tokens)
    inside = real[:, :, None] & real[:, None, :]
    pairs = torch.where(inside, (first_pair + places * size)[:, :, None] + places, 0)

    ids = layout.ids
    if ids.dtype == torch.uint16:  # which few devices can index or convert
        ids = ids.view(torch.int16).int() & 0xFFFF
    padded_ids = ids[pairs]

    def per_pair(values: Tensor, padding: float) -> Tensor:
        return look_up(values, padded_ids).masked_fill(~inside[:, None], padding)

    bias = per_pair(table, float("-inf"))
    extended = [F.pad(x, (0, -dim % _DIM_STEP, 0, 0, 0, 1)) for x in (q, k, v)]
    queries, keys, values = (x[rows] for x in extended)
    if score_factor is None and weight_factor is None:
        out = _sdpa(queries, keys, values, bias.to(q.dtype), dropout, scale)
    else:
        factor = None if score_factor is None else per_pair(score_factor, 0)
        weights = softmax_weights(queries * scale, keys, bias, factor)
        if weight_factor is not None:
            weights = weights * per_pair(weight_factor, 0)
        out = weighted_sums(F.dropout(weights, dropout), values)
    # The spare tokens come last. Each has one pair, with itself, and so keeps its value.
    spares = extended[2]
    if weight_factor is not None:
        own = layout.tiles[-1, PAIR] + torch.arange(-tokens, 1, device=q.device).clamp(max=-1)
        spares = spares * F.embedding(ids[own], weight_factor).to(v.dtype)[:, :, None]
    return spares.index_put((rows.flatten(),), out.flatten(0, 1))[:tokens, :, :dim].contiguous()
