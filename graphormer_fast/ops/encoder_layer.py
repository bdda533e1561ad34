"""A whole encoder layer in one C++ call, for inference on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._native import C
from ..batch import GraphBatch
from .fusion import array, fusable, is_fp32_on_cpu, is_plain, optional_array
from .linear import kernel_parameters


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
    attention = layer.self_attn
    heads, norms = attention.num_heads, (layer.self_attn_layer_norm, layer.final_layer_norm)
    if not (
        activation is F.gelu
        and isinstance(batch, GraphBatch)
        and batch.relation_ids.is_cpu
        and is_fp32_on_cpu(table)
        and table.shape == (batch.num_relations, heads)
        and x.shape == (batch.num_tokens, heads * attention.head_dim)
        and all(is_plain(norm, nn.LayerNorm) for norm in norms)
    ):
        return None
    projections = (attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj)
    maps = kernel_parameters((*projections, layer.fc1, layer.fc2))
    affine = [parameter for norm in norms for parameter in (norm.weight, norm.bias)]
    if maps is None or not all(map(is_fp32_on_cpu, affine)):
        return None
    out = x.new_empty(x.shape)
    C.encoder_layer(
        array(x),
        list(map(optional_array, maps + affine)),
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
