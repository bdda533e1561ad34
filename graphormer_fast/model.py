"""The whole model. Its state dict has the keys of transformers' graph classifier."""

import functools
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import functional
from .batch import GraphBatch
from .checkpoints import trainer
from .config import GraphormerConfig
from .losses import compute_loss
from .modules import (
    GraphAttnBias,
    GraphNodeFeature,
    GraphormerGraphEncoderLayer,
    activation_function,
    make_linear,
)
from .ops.attention.op import add_pair_bias, check_table
from .ops.attention.route import explain_attention
from .ops.chooser import (
    Route,
    choose,
    is_capturing,
    is_transformed,
    warn_of_edit,
)
from .ops.description import called_parts, edit_of, name_within, other_forward
from .ops.layer import steps
from .ops.layer.stack import run_layers

# Lightning saves a config among its hyperparameters, and loads them with weights_only=True.
torch.serialization.add_safe_globals([GraphormerConfig])

# The modules that have kernels only on a GPU, with the functions that choose their routes.
_ENCODINGS = (
    ("graph_node_feature", GraphNodeFeature, functional.embedding_route),
    ("graph_attn_bias", GraphAttnBias, functional.table_route),
)


def _call(module: nn.Module, kind: type[nn.Module], backend: str, *arguments: Any) -> Tensor:
    """Passes `backend` only to our own `forward`, since a user's may not take it."""
    options = {} if other_forward(module, kind) else {"backend": backend}
    return module(*arguments, **options)


class _GraphEncoder(nn.Module):
    checkpointing: dict[str, Any] | None = None
    """The options of `torch.utils.checkpoint` for each layer, or None without checkpointing."""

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
            # Checkpoints have this norm, but the reference never applies it. It is frozen so that
            # DistributedDataParallel does not wait for its gradient.
            self.final_layer_norm = nn.LayerNorm(width).requires_grad_(False)
        self.layers = nn.ModuleList(
            GraphormerGraphEncoderLayer(config) for _ in range(config.num_hidden_layers)
        )
        self.layers[: config.num_trans_layers_to_freeze].requires_grad_(False)

    def embed(
        self, batch: GraphBatch, perturb: Tensor | None, backend: str = "auto"
    ) -> tuple[Tensor, Tensor]:
        """The first layer's input [tokens, width], and the bias table [relations, heads]."""
        x = _call(self.graph_node_feature, GraphNodeFeature, backend, batch, perturb)
        if self.embed_scale is not None:
            x = x * self.embed_scale
        if self.emb_layer_norm is not None:
            x = self.emb_layer_norm(x)
        return self.dropout_module(x), _call(self.graph_attn_bias, GraphAttnBias, backend, batch)

    def forward(
        self,
        batch: GraphBatch,
        perturb: Tensor | None,
        vnodes_only: bool,
        backend: str,
        pair_bias: Tensor | None = None,
    ) -> Tensor:
        x, table = self.embed(batch, perturb, backend)
        table, batch = add_pair_bias(table, batch, pair_bias)
        layers = list(enumerate(self.layers))
        if self.training and self.layerdrop > 0:
            if is_capturing():
                raise RuntimeError("a CUDA graph would replay one draw of layerdrop; set it to 0")
            layers = [layer for layer in layers if torch.rand((), device="cpu") > self.layerdrop]
        rows = batch.vnode_tokens if vnodes_only else None
        described = [self._describe(index, layer) for index, layer in layers]
        options = self.checkpointing if self.training and torch.is_grad_enabled() else None
        if layers and all(described) and options is None:
            for heads in {layer.attention.heads for layer in described}:
                check_table(table, batch, x.shape[0], heads)
            return run_layers(described, x, table, batch.layout, backend, rows)
        for _, layer in layers:
            call = functools.partial(layer, rows=None, backend=backend)
            x = (
                call(x, table, batch)
                if options is None
                else checkpoint(call, x, table, batch, **options)
            )
        return steps.select(x, rows)

    def _describe(self, index: int, module: Any) -> Any:
        """The layer's description, or None if the module itself has to be called."""
        name, edit = f"layers.{index}", edit_of(module, GraphormerGraphEncoderLayer)
        if edit is None:
            layer = module.describe()
            called = called_parts(layer)
            if not called:
                return layer
            if torch.compiler.is_compiling():
                return None
            name, edit = f"{name}.{name_within(module, *called[0])}", called[0][1].reason
        warn_of_edit(self, name, edit)
        return None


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


@functools.cache
@torch.inference_mode(False)
def _constants(values: Any, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """Cached for good: a CUDA graph cannot replay a copy from the CPU, and keeps the addresses."""
    return torch.tensor(values, dtype=dtype, device=device).unbind()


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

    def forward(
        self,
        batch: GraphBatch,
        perturb: Tensor | None = None,
        *,
        pair_bias: Tensor | None = None,
        labels: Tensor | None = None,
        return_dict: bool = False,
    ) -> Any:
        """The logits, [graphs, num_classes].

        `perturb` [batch.num_nodes, width] is added to the embeddings, and `pair_bias`
        [pairs, heads] to every layer's scores. With `labels` the result is a dict of "loss" and
        "logits", and with `return_dict` alone one of "logits".
        """
        logits = self.head(self.readout(batch, perturb, pair_bias=pair_bias))
        if labels is not None:
            loss = compute_loss(logits, labels, self.config, batch.graph_mask)
            return {"loss": loss, "logits": logits}
        return {"logits": logits} if return_dict else logits

    def encode(
        self, batch: GraphBatch, perturb: Tensor | None = None, *, pair_bias: Tensor | None = None
    ) -> Tensor:
        """The last layer's states: [batch.num_tokens, width], VNode first in each graph."""
        return self.encoder.graph_encoder(batch, perturb, False, self.backend, pair_bias)

    def readout(
        self, batch: GraphBatch, perturb: Tensor | None = None, *, pair_bias: Tensor | None = None
    ) -> Tensor:
        """The VNodes' last states: [graphs, width]."""
        return self.encoder.graph_encoder(batch, perturb, True, self.backend, pair_bias)

    def head(self, vnode_states: Tensor) -> Tensor:
        """The logits [graphs, num_classes] for the VNodes' states [graphs, width]."""
        out = self.classifier(self.encoder(vnode_states))
        mean, std = self.config.target_mean, self.config.target_std
        if mean is None or std is None:
            return out
        # In half precision, a large mean would swallow the prediction.
        out = out.to(torch.promote_types(out.dtype, torch.float32))
        if torch.compiler.is_compiling() or type(out) is not Tensor or is_transformed():
            return out * out.new_tensor(std) + out.new_tensor(mean)
        factor, shift = _constants((std, mean), out.dtype, out.device)
        return torch.addcmul(shift, out, factor)

    @torch.no_grad()
    def attention_maps(self, batch: GraphBatch, *, pair_bias: Tensor | None = None) -> list[Tensor]:
        """Per graph, the weights before dropout: [layers, heads, queries, keys], VNode first."""
        encoder = self.encoder.graph_encoder
        x, table = encoder.embed(batch, None, self.backend)
        table, batch = add_pair_bias(table, batch, pair_bias)
        maps: list[Tensor] = []
        layer: Any
        for layer in encoder.layers:
            dropout = layer.self_attn.dropout_module
            with dropout.register_forward_pre_hook(
                lambda _, given: maps.append(given[0].T.clone())
            ):
                x = layer(x, table, batch, backend=self.backend)
        sizes = batch.layout.sizes.tolist()
        graphs = torch.stack(maps).split([n * n for n in sizes], 2) if maps else []
        return [
            one.unflatten(2, (n, n)) for one, n in zip(graphs, sizes[: len(batch)], strict=False)
        ]

    def gradient_checkpointing_enable(
        self, gradient_checkpointing_kwargs: dict[str, Any] | None = None
    ) -> None:
        """In training, keeps only each layer's input, and recomputes the rest."""
        options = {"use_reentrant": False} | (gradient_checkpointing_kwargs or {})
        self.encoder.graph_encoder.checkpointing = options

    def gradient_checkpointing_disable(self) -> None:
        self.encoder.graph_encoder.checkpointing = None

    def graphormer_fast_routes(self) -> list[tuple[str, Route]]:
        encoder, like, routes = self.encoder.graph_encoder, next(self.parameters()), []
        has_kernels = choose(self.backend, like).name == "triton"
        for name, kind, route_of in _ENCODINGS if has_kernels else ():
            module = getattr(encoder, name)
            edit = edit_of(module, kind)
            route = Route("its own forward", edit) if edit else route_of(module, self.backend)[0]
            routes.append((name, route))
        layer: Any
        for index, layer in enumerate(encoder.layers):
            if isinstance(layer, GraphormerGraphEncoderLayer):
                ((_, route),) = layer.graphormer_fast_routes(self.backend)
            edit = edit_of(layer, GraphormerGraphEncoderLayer)
            routes.append((f"layers.{index}", Route("its own forward", edit) if edit else route))
        heads, width = self.config.num_attention_heads, self.config.embedding_dim
        drops = self.training and self.config.attention_dropout > 0
        attention = explain_attention(self.backend, like, heads, width // heads, drops)
        return [*routes, ("attention", attention)]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if trainer.is_saving():
            destination[prefix + trainer.CONFIG_KEY] = trainer.encode(self.config)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dict.pop(prefix + trainer.CONFIG_KEY, None)  # torch passes a copy
        super()._load_from_state_dict(state_dict, prefix, *args)

    @classmethod
    def from_pretrained(
        cls, path_or_hub_id: str | os.PathLike[str], *, new_head: bool = False, **overrides: Any
    ) -> "Graphormer":
        """Loads a folder, a hub id, or a file of fairseq, Lightning or `torch.save`, in eval mode.

        `overrides` are config fields. `new_head=True` initialises a new output layer, for
        fine-tuning with another `num_classes`.
        """
        from .checkpoints.load import load_model

        return load_model(cls, Graphormer, path_or_hub_id, new_head, overrides)

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, dialect: str | None = None
    ) -> None:
        """Writes `config.json` and `model.safetensors`, atomically.

        `dialect="hf"` converts the weights to predict the same behind transformers' collator.
        """
        from .checkpoints.save import save_model

        save_model(self, Graphormer, folder, dialect)
