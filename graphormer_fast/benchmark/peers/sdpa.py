"""The encoder's layers as one would write them in plain PyTorch today."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import GraphormerConfig
from ...model import Graphormer
from .padding import aligned_head_dim


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight.clone()), nn.Parameter(bias.clone())
    return linear


class SdpaLayer(nn.Module):
    """A preset's layer: post-LayerNorm and GELU. One matmul gives q, k and v."""

    @torch.no_grad()
    def __init__(self, ours: Any, config: GraphormerConfig, aligned: bool) -> None:
        """`aligned` widens the heads for a GPU, with weights of zero that get no gradient."""
        super().__init__()
        self.config, self.heads = config, config.num_attention_heads
        head_dim, attention = config.embedding_dim // self.heads, ours.self_attn
        self.scale = head_dim**-0.5
        zeros = aligned_head_dim(head_dim) - head_dim if aligned else 0

        def widened(x: Tensor) -> Tensor:
            return F.pad(x.unflatten(-1, (self.heads, -1)), (0, zeros)).flatten(-2)

        maps = (attention.q_proj, attention.k_proj, attention.v_proj)
        self.qkv = _linear(
            torch.cat([widened(part.weight.T).T for part in maps]).contiguous(),
            torch.cat([widened(part.bias) for part in maps]),
        )
        self.out_proj = _linear(widened(attention.out_proj.weight), attention.out_proj.bias)
        self.attn_norm, self.fc1, self.fc2, self.ffn_norm = copy.deepcopy(
            (ours.self_attn_layer_norm, ours.fc1, ours.fc2, ours.final_layer_norm)
        )

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        """x is [graphs, tokens, width], and `bias` [graphs, heads, tokens, tokens]."""
        config = self.config
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        p = config.attention_dropout * self.training
        mixed = F.scaled_dot_product_attention(q, k, v, bias, p, scale=self.scale)
        x = self.attn_norm(x + self.out_proj(mixed.transpose(1, 2).flatten(2)))
        hidden = F.dropout(F.gelu(self.fc1(x)), config.activation_dropout, self.training)
        return self.ffn_norm(x + self.fc2(hidden))


class SdpaLayers(nn.Module):
    def __init__(self, model: Graphormer, aligned: bool, depth: int | None = None) -> None:
        """A copy of the model's layers, or of the first `depth`."""
        super().__init__()
        ours = list(model.encoder.graph_encoder.layers)[:depth]
        self.layers = nn.ModuleList(SdpaLayer(layer, model.config, aligned) for layer in ours)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, bias)
        return x
