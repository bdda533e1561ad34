"""The attention operator: its inputs, output shapes and reference implementation."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...layout import PairLayout
from ...reference.attention import packed_attention
from ..op import Op


class Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor
    layout: PairLayout
    seed: Tensor | None
    dropout: float
    scale: float
    score_factor: Tensor | None = None
    weight_factor: Tensor | None = None


# The inputs that are [relations, heads].
TABLES = ("table", "score_factor", "weight_factor")


def _reference(i: Attention) -> Tensor:
    q, k, v, table, layout, seed, dropout, scale, score_factor, weight_factor = i
    return packed_attention(
        q, k, v, table, layout.ids, layout.sizes, seed, dropout, scale, score_factor, weight_factor
    )


def _shapes(inputs: Attention, save: bool) -> list[Tensor]:
    """The output [tokens, heads, dim] and, with `save`, softmax statistics [tokens, 2, heads]."""
    q = inputs.q
    stats = q.new_empty((q.shape[0], 2, q.shape[1]), dtype=torch.float32)
    return [q.new_empty(q.shape), stats][: 1 + save]


ATTENTION = Op(
    "attention",
    Attention,
    reference=_reference,
    shapes=_shapes,
    needs_result=True,
)
