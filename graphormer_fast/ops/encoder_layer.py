"""A whole encoder layer in one C++ call, for inference on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._native import C
from ..batch import GraphBatch
from .fusion import array, fusable, is_fp32_on_cpu, optional_array, plain_parameters
from .linear import kernel_parameters

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
_NORMS = ("self_attn_layer_norm", "final_layer_norm")


def applies(x: Tensor, backend: str) -> bool:
    return (
        not torch.is_grad_enabled()
        and backend in ("auto", "cpu")
        and fusable(backend, x)
        and not torch.is_autocast_enabled("cpu")
    )


def run(
    layer: Any,
    x: Tensor,
    table: Tensor,
    batch: GraphBatch,
    activation: Callable[[Tensor], Tensor],
) -> Tensor | None:
    """The layer without dropout, or None if it has to go step by step.

    That includes bad input, which the single steps explain.
    """
    parts = layer._modules  # faster than attributes
    attention, norms = parts["self_attn"], [parts[name] for name in _NORMS]
    heads = attention.num_heads
    if not (
        activation is F.gelu
        and isinstance(batch, GraphBatch)
        and batch.relation_ids.is_cpu
        and is_fp32_on_cpu(table)
        and table.shape == (batch.num_relations, heads)
        and x.shape == (batch.num_tokens, heads * attention.head_dim)
    ):
        return None
    projections = map(attention._modules.get, _PROJECTIONS)
    parameters = kernel_parameters((*projections, parts["fc1"], parts["fc2"]))
    if parameters is None:
        return None
    for norm in norms:
        pair = plain_parameters(norm, nn.LayerNorm)
        if pair is None or pair[1] is None:
            return None
        parameters += pair
    out = x.new_empty(x.shape)
    C.encoder_layer(
        array(x),
        list(map(optional_array, parameters)),
        array(table),
        array(batch.relation_ids),
        batch.sizes.numpy(),
        out.numpy(),
        attention.scaling,
        (norms[0].eps, norms[1].eps),
        bool(getattr(layer, "pre_layernorm", False)),
        torch.get_num_threads(),
    )
    return out
