"""The reference implementation of Graphormer, on padded batches."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import GraphormerConfig

_ENCODER = "encoder.graph_encoder."


class DenseGraphormer(nn.Module):
    """Computes `Graphormer` from `dense_batch`'s tensors, with a copy of a model's state dict.

    `weights[key]` is the parameter for a key of that state dict.
    """

    def __init__(self, config: GraphormerConfig, state_dict: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.config = config
        self.keys = list(state_dict)
        self.values = nn.ParameterList(value.detach().clone() for value in state_dict.values())

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(zip(self.keys, self.values, strict=True))

    def _weight(self, key: str) -> Tensor:
        """Looked up on each use, since export and `functional_call` swap the parameters."""
        return self.values[self.keys.index(key)]

    def _embed(self, name: str, index: Tensor) -> Tensor:
        return F.embedding(index, self._weight(f"{_ENCODER}{name}.weight"), padding_idx=0)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        bias = self._weight(f"{name}.bias") if f"{name}.bias" in self.keys else None
        return F.linear(x, self._weight(f"{name}.weight"), bias)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._weight(f"{name}.weight"), self._weight(f"{name}.bias")
        return F.layer_norm(x, weight.shape, weight, bias)

    def _activate(self, x: Tensor) -> Tensor:
        name = self.config.activation_fn
        if name.startswith("gelu_"):
            return F.gelu(x, approximate="tanh")
        return x if name == "linear" else getattr(F, name)(x)

    def _drop(self, x: Tensor, p: float) -> Tensor:
        return F.dropout(x, p, self.training)

    def bias(self, batch: Mapping[str, Tensor]) -> Tensor:
        """[graphs, heads, tokens, tokens]: spatial plus edge encoding, the VNode, and the mask."""
        heads, hops = self.config.num_attention_heads, self.config.multi_hop_max_dist
        pairs = self._embed("graph_attn_bias.spatial_pos_encoder", batch["spatial_pos"])
        if self.config.edge_type == "multi_hop":
            edges = self._embed("graph_attn_bias.edge_encoder", batch["edge_input"]).mean(-2)
            per_hop = self._weight(f"{_ENCODER}graph_attn_bias.edge_dis_encoder.weight")
            per_hop = per_hop.view(-1, heads, heads)[: edges.shape[3]]
            length = (batch["spatial_pos"] - 1).clamp(1, hops)
            pairs = pairs + torch.einsum("bijkg,kgh->bijh", edges, per_hop) / length[..., None]
        else:
            edges = self._embed("graph_attn_bias.edge_encoder", batch["attn_edge_type"])
            pairs = pairs + edges.mean(-2)
        graphs, tokens, _ = batch["attn_bias"].shape
        vnode = self._weight(f"{_ENCODER}graph_attn_bias.graph_token_virtual_distance.weight")
        bias = vnode.view(1, heads, 1, 1).repeat(graphs, 1, tokens, tokens)
        bias[:, :, 1:, 1:] = pairs.permute(0, 3, 1, 2)
        return bias + 2 * batch["attn_bias"][:, None].to(bias.dtype)

    def _attention(self, name: str, x: Tensor, bias: Tensor) -> Tensor:
        heads = self.config.num_attention_heads
        q, k, v = (
            self._linear(f"{name}.{part}_proj", x).unflatten(-1, (heads, -1)).transpose(1, 2)
            for part in "qkv"
        )
        scores = (q * q.shape[-1] ** -0.5) @ k.mT + bias
        weights = self._drop(scores.softmax(-1), self.config.attention_dropout)
        return self._linear(f"{name}.out_proj", (weights @ v).transpose(1, 2).flatten(2))

    def _layer(self, name: str, x: Tensor, bias: Tensor) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return self._attention(f"{name}.self_attn", x, bias)

        def feed_forward(x: Tensor) -> Tensor:
            hidden = self._activate(self._linear(f"{name}.fc1", x))
            return self._linear(f"{name}.fc2", self._drop(hidden, self.config.activation_dropout))

        for block, norm in ((attend, "self_attn_layer_norm"), (feed_forward, "final_layer_norm")):
            if self.config.pre_layernorm:
                x = x + self._drop(block(self._norm(f"{name}.{norm}", x)), self.config.dropout)
            else:
                x = self._norm(f"{name}.{norm}", x + self._drop(block(x), self.config.dropout))
        return x

    def encode(self, batch: Mapping[str, Tensor], perturb: Tensor | None = None) -> Tensor:
        """[graphs, tokens, width]. `perturb` is [graphs, nodes, width]."""
        config = self.config
        nodes = (
            self._embed("graph_node_feature.atom_encoder", batch["x"]).sum(-2)
            + self._embed("graph_node_feature.in_degree_encoder", batch["in_degree"])
            + self._embed("graph_node_feature.out_degree_encoder", batch["out_degree"])
        )
        if perturb is not None:
            nodes = nodes + perturb
        vnode = self._weight(f"{_ENCODER}graph_node_feature.graph_token.weight")
        x = torch.cat([vnode.expand(nodes.shape[0], 1, -1), nodes], dim=1)
        if config.embed_scale is not None:
            x = x * config.embed_scale
        if config.encoder_normalize_before:
            x = self._norm(f"{_ENCODER}emb_layer_norm", x)
        x = self._drop(x, config.dropout)

        is_padding = F.pad(batch["x"][:, :, 0] == 0, (1, 0))
        bias = self.bias(batch).masked_fill(is_padding[:, None, None], float("-inf"))
        for layer in range(config.num_hidden_layers):
            if not (self.training and config.layerdrop and torch.rand(()) <= config.layerdrop):
                x = self._layer(f"{_ENCODER}layers.{layer}", x, bias)
        return x

    def forward(self, batch: Mapping[str, Tensor], perturb: Tensor | None = None) -> Tensor:
        """[graphs, num_classes], from the VNode's last state."""
        x = self._linear("encoder.lm_head_transform_weight", self.encode(batch, perturb)[:, 0])
        x = self._norm("encoder.layer_norm", self._activate(x))
        out = self._linear("classifier.classifier", x)
        out = out + self._weight("classifier.lm_output_learned_bias")
        mean, std = self.config.target_mean, self.config.target_std
        return out if mean is None else out * out.new_tensor(std) + out.new_tensor(mean)
