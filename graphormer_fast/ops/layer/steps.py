"""Runs a layer step by step: a kernel for each described part, and a call for each opaque one.

With `backend="reference"` and the same seeds, this is the fused layers' reference implementation.
"""

from typing import Any

import torch
from torch import Tensor

from ...layout import PairLayout
from ...reference.attention import mix_values, pair_weights
from ..attention.op import attend, check_operands, draw_seed
from ..description import Layer, OpaqueModule, SelfAttention
from ..linear import linear
from ..pointwise.op import activate, add_norm, normalize


def draw_seeds(layer: Layer, device: torch.device) -> Tensor | None:
    """[4] dropout seeds: for the attention weights, the attention branch, the activation and the
    feed-forward branch. None if nothing is dropped."""
    rates = (getattr(layer.attention, "dropout", 0), layer.dropout, layer.activation_dropout)
    return draw_seed(device, 4) if any(isinstance(p, float) and p > 0 for p in rates) else None


def self_attention(
    attention: SelfAttention,
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    """Maps x [tokens, width] to [tokens, width], or to [len(rows), width]."""
    q, k, v = (
        linear(projection, x, backend).unflatten(1, (attention.heads, -1))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    check_operands("tokens, heads, head_dim", q, k, v, "table", table)
    if isinstance(attention.dropout, OpaqueModule):
        weights = pair_weights(q * attention.scale, k, table, layout.ids, layout.sizes)
        out = mix_values(attention.dropout.module(weights), v, layout.sizes)
    else:
        out = attend(q, k, v, table, layout, attention.dropout, attention.scale, backend, seed)
    return linear(attention.out_proj, select(out.flatten(1), rows), backend)


def select(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows)


def encoder_layer(
    layer: Layer,
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None,
    seeds: Tensor | None,
) -> Tensor:
    """Maps x [tokens, width] to [tokens, width], or to [len(rows), width].

    After attention only `rows` are computed, and the dropout masks number them from zero.
    """
    seed: Any = [None] * 4 if seeds is None else seeds.unbind()
    first, second, pre = layer.attn_norm, layer.ffn_norm, layer.pre_norm

    states = normalize(first, x) if pre else x
    if isinstance(layer.attention, OpaqueModule):
        branch = select(layer.attention.module(states), rows)
    else:
        branch = self_attention(layer.attention, states, table, layout, backend, rows, seed[0])
    x = add_norm(select(x, rows), branch, layer.dropout, seed[1], None if pre else first, backend)

    hidden = linear(layer.fc1, normalize(second, x) if pre else x, backend)
    hidden = activate(hidden, layer.activation, layer.activation_dropout, seed[2], backend)
    branch = linear(layer.fc2, hidden, backend)
    return add_norm(x, branch, layer.dropout, seed[3], None if pre else second, backend)


def run(
    layers: list[Layer],
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None,
) -> Tensor:
    """Implements `stack.run_layers` step by step."""
    for depth, layer in enumerate(layers, 1):
        own_rows = rows if depth == len(layers) else None
        x = encoder_layer(layer, x, table, layout, backend, own_rows, draw_seeds(layer, x.device))
    return x
