"""Fused attention in place of DGL's `BiasedMHA`, with the same parameters and the same bias.

fast = FusedBiasedMHA(feat_size, num_heads)
fast.load_state_dict(biased_mha.state_dict())
out = fast(ndata, attn_bias, lengths)     # was: biased_mha(ndata, attn_bias, attn_mask)
"""

import torch
from torch import Tensor, nn

import graphormer_fast as gf


class FusedBiasedMHA(nn.Module):
    """For `attn_bias_type="add"`. To mask more than the padding, put -inf in the bias."""

    def __init__(
        self, feat_size: int, num_heads: int, bias: bool = True, attn_drop: float = 0.1
    ) -> None:
        super().__init__()
        self.num_heads, self.attn_drop = num_heads, attn_drop
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(feat_size, feat_size, bias) for _ in range(4)
        )

    def forward(self, ndata: Tensor, attn_bias: Tensor, lengths: Tensor) -> Tensor:
        """`ndata` is [B, T, feat_size], `attn_bias` [B, T, T, H] and `lengths` [B]."""
        q, k, v = (
            project(ndata).unflatten(2, (self.num_heads, -1))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        out = gf.dense_attention(q, k, v, attn_bias, lengths, self.attn_drop * self.training)
        return self.out_proj(out.flatten(2))


if __name__ == "__main__":
    attn_bias = torch.randn(3, 20, 20, 8, requires_grad=True)
    out = FusedBiasedMHA(64, 8)(torch.randn(3, 20, 64), attn_bias, torch.tensor([20, 7, 12]))
    out.sum().backward()
    print("output", list(out.shape))
