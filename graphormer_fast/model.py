"""The whole model. Its state dict has the keys of transformers' graph classifier."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from . import functional
from .batch import GraphBatch
from .config import GraphormerConfig
from .modules import (
    GraphAttnBias,
    GraphNodeFeature,
    GraphormerGraphEncoderLayer,
    activation_function,
    make_linear,
)
from .reference.attention import attention_weights


class _GraphEncoder(nn.Module):
    def __init__(self, config: GraphormerConfig) -> None:
        super().__init__()
        width = config.embedding_dim
        self.embed_scale = config.embed_scale
        self.layerdrop = config.layerdrop
        self.dropout_module = nn.Dropout(config.dropout)
        self.graph_node_feature = GraphNodeFeature(config)
        self.graph_attn_bias = GraphAttnBias(config)
        self.emb_layer_norm = nn.LayerNorm(width) if config.encoder_normalize_before else None
        if config.pre_layernorm:
            # Checkpoints have it, but the reference never applies it. Frozen, it does not make
            # DistributedDataParallel wait for a gradient.
            self.final_layer_norm = nn.LayerNorm(width).requires_grad_(False)
        self.layers = nn.ModuleList(
            GraphormerGraphEncoderLayer(config) for _ in range(config.num_hidden_layers)
        )
        self.layers[: config.num_trans_layers_to_freeze].requires_grad_(False)

    def embed(self, batch: GraphBatch, perturb: Tensor | None) -> tuple[Tensor, Tensor]:
        x = functional.normalize_embeddings(self, self.graph_node_feature(batch, perturb))
        return x, self.graph_attn_bias(batch)

    def forward(
        self, batch: GraphBatch, perturb: Tensor | None, vnodes_only: bool, backend: str
    ) -> Tensor:
        x, table = self.embed(batch, perturb)
        layers = list(self.layers)
        if self.training and self.layerdrop > 0:
            layers = [layer for layer in layers if torch.rand(()) > self.layerdrop]
        rows = batch.vnode_tokens if vnodes_only else None
        for depth, layer in enumerate(layers, 1):
            x = layer(x, table, batch, rows=rows if depth == len(layers) else None, backend=backend)
        return x if layers or rows is None else x[rows]


class _Encoder(nn.Module):
    def __init__(self, config: GraphormerConfig) -> None:
        super().__init__()
        width = config.embedding_dim
        self.graph_encoder = _GraphEncoder(config)
        self.lm_head_transform_weight = make_linear(width, width, config)
        self.activation_fn = activation_function(config.activation_fn)
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, states: Tensor) -> Tensor:
        return self.layer_norm(self.activation_fn(self.lm_head_transform_weight(states)))


class _Classifier(nn.Module):
    def __init__(self, config: GraphormerConfig) -> None:
        super().__init__()
        self.lm_output_learned_bias = nn.Parameter(torch.zeros(1))
        self.classifier = make_linear(config.embedding_dim, config.num_classes, config, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.classifier(features) + self.lm_output_learned_bias


class Graphormer(nn.Module):
    """Graphormer with a graph-level head. `backend` is passed to `attention`."""

    def __init__(self, config: GraphormerConfig, *, backend: str = "auto") -> None:
        super().__init__()
        if not isinstance(config, GraphormerConfig):
            raise TypeError(
                f"config must be graphormer_fast's GraphormerConfig, not {type(config)}"
            )
        self.config = config
        self.backend = backend
        self.encoder = _Encoder(config)
        self.classifier = _Classifier(config)

    def forward(self, batch: GraphBatch, perturb: Tensor | None = None) -> Tensor:
        """[graphs, num_classes]. `perturb` [batch.num_nodes, width] is added to the embeddings."""
        return self._head(self._readout(batch, perturb))

    def encode(self, batch: GraphBatch, perturb: Tensor | None = None) -> Tensor:
        """The last layer's states: [batch.num_tokens, width], VNode first in each graph."""
        return self.encoder.graph_encoder(batch, perturb, False, self.backend)

    @torch.no_grad()
    def attention_maps(self, batch: GraphBatch) -> list[Tensor]:
        """Per graph, the weights before dropout: [layers, heads, queries, keys], VNode first."""
        encoder = self.encoder.graph_encoder
        x, table = encoder.embed(batch, None)
        maps = []
        layer: Any
        for layer in encoder.layers:
            states = layer.self_attn_layer_norm(x) if layer.pre_layernorm else x
            q, k, _ = functional.project(layer.self_attn, states, self.backend)
            scale = layer.self_attn.scaling
            maps.append(attention_weights(q, k, table, batch.relation_ids, batch.sizes, scale))
            x = layer(x, table, batch, backend=self.backend)
        return [torch.stack(layers) for layers in zip(*maps, strict=True)]

    def _readout(self, batch: GraphBatch, perturb: Tensor | None = None) -> Tensor:
        return self.encoder.graph_encoder(batch, perturb, True, self.backend)

    def _head(self, vnode_states: Tensor) -> Tensor:
        out = self.classifier(self.encoder(vnode_states))
        if self.config.target_mean is None:
            return out
        # In half precision, a large mean would swallow the prediction.
        out = out.to(torch.promote_types(out.dtype, torch.float32))
        scaling = torch.tensor([self.config.target_std, self.config.target_mean], dtype=out.dtype)
        std, mean = scaling.to(out.device, non_blocking=True)
        return out * std + mean

    @classmethod
    def from_pretrained(
        cls, path_or_hub_id: str | os.PathLike[str], *, new_head: bool = False, **overrides: Any
    ) -> "Graphormer":
        """Loads a Hugging Face folder or hub id, or a fairseq `.pt` file, in eval mode.

        `overrides` are config fields. `new_head=True` draws a fresh output layer for fine-tuning,
        which another `num_classes` needs.
        """
        from .checkpoints.load import load_model

        return load_model(cls, path_or_hub_id, new_head, overrides)

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, dialect: str | None = None
    ) -> None:
        """Writes `config.json` and `model.safetensors`, atomically.

        `dialect="hf"` converts the weights to predict the same behind transformers' collator.
        """
        from .checkpoints.save import save_model

        save_model(self, folder, dialect)
