"""Attention through torch's SDPA on padded graphs, for devices on which our kernels cannot run.

All shapes follow from the layout's shapes, and nothing synchronizes, so this route can be compiled
and captured in a CUDA graph. Its dropout draws other masks than the kernels do.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layout import PairLayout

# The memory-efficient kernel takes multiples of this as head dims.
_DIM_STEP = 8


def padded_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, layout: PairLayout, dropout: float, scale: float
) -> Tensor:
    """q, k, v and the result are [tokens, heads, dim], and `table` is [relations, heads]."""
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
    bias = F.embedding(ids[pairs], table).to(q.dtype).permute(0, 3, 1, 2)
    bias = bias.masked_fill(~inside[:, None], float("-inf"))
    # SDPA's kernels disagree on a query whose keys are all masked.
    all_masked = (bias == float("-inf")).all(-1, keepdim=True)
    extended = [F.pad(x, (0, -dim % _DIM_STEP, 0, 0, 0, 1)) for x in (q, k, v)]
    queries, keys, values = (x[rows].transpose(1, 2) for x in extended)
    bias = bias.masked_fill(all_masked, 0).contiguous()
    out = F.scaled_dot_product_attention(queries, keys, values, bias, dropout, scale=scale)
    out = out.masked_fill(all_masked, 0).transpose(1, 2).flatten(0, 1)
    # A spare token attends to itself, and so keeps its value.
    return extended[2].index_put((rows.flatten(),), out)[:tokens, :, :dim].contiguous()
