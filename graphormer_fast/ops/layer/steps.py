"""Runs a layer step by step: a kernel for each described part, and a call for each opaque one.

With `backend="reference"` and the same seeds, this is the fused layers' reference implementation.
"""

from typing import Any

from torch import Tensor

from ...layout import PairLayout
from ...reference.attention import mix_values, pair_weights
from ..attention.op import attend, check_operands
from ..description import Layer, OpaqueModule, SelfAttention
from ..linear import linear
from ..pointwise.op import activate, add_norm, normalize
from .grouping import AlikeLayers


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

    After attention only `rows` are computed, and the dropout masks number them from zero. The
    [4] `seeds` are for the attention weights, the attention branch, the activation and the
    feed-forward branch.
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
    group: AlikeLayers,
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None,
    seeds: Tensor | None,
) -> Tensor:
    """Runs a group of `stack.run_layers` step by step. `seeds` is [layers, 4]."""
    for depth, layer in enumerate(group.layers):
        own_rows = rows if depth == len(group.layers) - 1 else None
        own_seeds = None if seeds is None else seeds[depth]
        x = encoder_layer(layer, x, table, layout, backend, own_rows, own_seeds)
    return x
