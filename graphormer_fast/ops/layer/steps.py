"""A layer step by step: a kernel for each part that is described, and a call for each that is not.

With `backend="reference"` and the same seeds, it is the plain form of the whole-layer kernels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layout import PairLayout
from ...reference.attention import mix_values, pair_weights
from ..add_norm import ADD_NORM, AddNorm
from ..attention.op import attend, check_operands, draw_seed
from ..chooser import choose_add_norm, choose_gelu, choose_linear, drops_in_torch
from ..description import ACTIVATIONS, Called, Layer, LinearWeights, Norm, SelfAttention
from ..gelu import GELU, Gelu
from ..linear import LINEAR, Linear


def draw_seeds(layer: Layer, device: torch.device) -> Tensor | None:
    """[4]: for attention's weights, its branch, the activation, and the feed-forward branch."""
    rates = (getattr(layer.attention, "dropout", 0), layer.dropout, layer.activation_dropout)
    return draw_seed(device, 4) if any(isinstance(p, float) and p > 0 for p in rates) else None


def linear(affine: LinearWeights | Called, x: Tensor, backend: str) -> Tensor:
    if isinstance(affine, Called):
        return affine.module(x)
    return LINEAR(Linear(x, affine.weight, affine.bias), choose_linear(backend, x, affine).name)


def normalize(norm: Norm | Called, x: Tensor) -> Tensor:
    if isinstance(norm, Called):
        return norm.module(x)
    return F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)


def add_norm(
    residual: Tensor,
    branch: Tensor,
    dropout: float | Called,
    seed: Tensor | None,
    norm: Norm | Called | None,
    backend: str,
) -> Tensor:
    """`norm(residual + dropout(branch))`"""
    if isinstance(dropout, Called):
        branch, dropout = dropout.module(branch), 0.0
    if isinstance(norm, Called):
        return norm.module(add_norm(residual, branch, dropout, seed, None, backend))
    weight, bias, eps = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    route = choose_add_norm(backend, residual, branch, norm, dropout > 0)
    if dropout and drops_in_torch(backend, route, branch):
        branch, dropout = F.dropout(branch, dropout), 0.0
    return ADD_NORM(AddNorm(residual, branch, weight, bias, eps, seed, dropout), route.name)


def activate(
    x: Tensor, activation: str | Called, dropout: float | Called, seed: Tensor | None, backend: str
) -> Tensor:
    """`dropout(activation(x))`"""
    if isinstance(dropout, Called):
        return dropout.module(activate(x, activation, 0.0, None, backend))
    if activation == "gelu":
        route = choose_gelu(backend, x, dropout > 0)
        if route.name != "reference":
            return GELU(Gelu(x, seed, dropout), route.name)
    x = activation.module(x) if isinstance(activation, Called) else ACTIVATIONS[activation](x)
    return add_norm(torch.zeros_like(x), x, dropout, seed, None, backend) if dropout else x


def self_attention(
    attention: SelfAttention,
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    """[tokens, width] to [tokens, width], or to the tokens in `rows`."""
    q, k, v = (
        linear(affine, x, backend).unflatten(1, (attention.heads, -1))
        for affine in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    check_operands("tokens, heads, head_dim", q, k, v, "table", table)
    if isinstance(attention.dropout, Called):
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
    """[tokens, width] to [tokens, width], or to the tokens in `rows`.

    Once attention is done, only `rows` are computed, and a dropout numbers them from zero.
    """
    seed: Any = [None] * 4 if seeds is None else seeds.unbind()
    first, second, pre = layer.attn_norm, layer.ffn_norm, layer.pre_norm

    states = normalize(first, x) if pre else x
    if isinstance(layer.attention, Called):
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
    """As `stack.run_layers`."""
    for depth, layer in enumerate(layers, 1):
        own_rows = rows if depth == len(layers) else None
        x = encoder_layer(layer, x, table, layout, backend, own_rows, draw_seeds(layer, x.device))
    return x
