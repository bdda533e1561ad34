"""Graphormer's building blocks on packed tokens, with the reference's parameter names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import functional
from .batch import GraphBatch, check_batch
from .config import GraphormerConfig
from .dialects import DIALECTS
from .ops.attention.op import check_table
from .ops.chooser import Route, choose
from .ops.description import (
    ACTIVATIONS,
    Layer,
    OpaqueModule,
    SelfAttention,
    called_parts,
    describe_attention,
    describe_layer,
    edit_of,
    name_within,
    remember_forward,
)
from .ops.layer import steps
from .ops.layer.route import choose_layer
from .ops.layer.stack import run_layers

INIT_STD = 0.02


def activation_function(name: str) -> Callable[[Tensor], Tensor]:
    return ACTIVATIONS["gelu_tanh" if name.startswith("gelu_") else name]


def make_linear(
    inputs: int, outputs: int, config: GraphormerConfig, bias: bool = True
) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    if config.apply_graphormer_init:
        nn.init.normal_(layer.weight, std=INIT_STD)
        if bias:
            nn.init.zeros_(layer.bias)
    return layer


def _make_embedding(rows: int, width: int, config: GraphormerConfig, padded: bool) -> nn.Embedding:
    weight = nn.init.normal_(torch.empty(rows, width), std=INIT_STD)
    # Without its own initialisation, the reference leaves the padding row random.
    if padded and config.apply_graphormer_init:
        weight[0] = 0
    return nn.Embedding(rows, width, padding_idx=0 if padded else None, _weight=weight)


class GraphNodeFeature(nn.Module):
    """The token embeddings: atom embeddings plus the centrality encoding, and the VNode."""

    def __init__(self, config: GraphormerConfig) -> None:
        super().__init__()
        self.config = config
        width = config.embedding_dim
        self.atom_encoder = _make_embedding(config.num_atoms + 1, width, config, True)
        self.in_degree_encoder = _make_embedding(config.num_in_degree, width, config, True)
        self.out_degree_encoder = _make_embedding(config.num_out_degree, width, config, True)
        self.graph_token = _make_embedding(1, width, config, False)

    def forward(
        self, batch: GraphBatch, perturb: Tensor | None = None, *, backend: str = "auto"
    ) -> Tensor:
        """[tokens, width]. `perturb` [nodes, width] is added to the nodes, as FLAG needs."""
        check_batch(batch, self.config, self.graph_token.weight)
        return functional.embed_tokens(self, batch, perturb, backend)


class GraphAttnBias(nn.Module):
    """The bias that all layers share: spatial, edge and VNode encodings, and the distance mask."""

    def __init__(self, config: GraphormerConfig) -> None:
        super().__init__()
        self.config = config
        self.edge_type = config.edge_type
        self.multi_hop_max_dist = config.multi_hop_max_dist
        heads = config.num_attention_heads
        self.edge_encoder = _make_embedding(config.num_edges + 1, heads, config, True)
        if config.multi_hop:
            self.edge_dis_encoder = _make_embedding(
                config.num_edge_dis * heads**2, 1, config, False
            )
        self.spatial_pos_encoder = _make_embedding(config.num_spatial, heads, config, True)
        self.graph_token_virtual_distance = _make_embedding(1, heads, config, False)

    def forward(self, batch: GraphBatch, *, backend: str = "auto") -> Tensor:
        """The bias table for `attention`: [relations, heads]."""
        check_batch(batch, self.config, self.graph_token_virtual_distance.weight)
        if batch.own_relations:
            raise ValueError(
                "a batch from with_relations is for gf.attention; give the model the collated "
                "batch, and your own bias as pair_bias=your_table[ids]"
            )
        masked_from = self.config.spatial_pos_max - DIALECTS[self.config.dialect].mask_shift
        return functional.relation_table(self, batch, masked_from, backend)


def _part(module: nn.Module, name: str) -> Any:
    """`getattr`, without the slow detour through `Module.__getattr__` for a submodule."""
    found = module._modules.get(name)
    return getattr(module, name) if found is None else found


def _edits(module: nn.Module, description: Layer | SelfAttention) -> str:
    called = called_parts(description)
    return "; ".join(f"{name_within(module, role, part)} {part.reason}" for role, part in called)


class MultiheadAttention(nn.Module):
    """Multi-head self-attention: the four projections around `attention`."""

    def __init__(self, config: GraphormerConfig) -> None:
        super().__init__()
        width = config.embedding_dim
        self.num_heads = config.num_attention_heads
        self.head_dim = width // self.num_heads
        self.scaling = self.head_dim**-0.5
        self.dropout_module = nn.Dropout(config.attention_dropout)
        self.k_proj = make_linear(width, width, config, config.bias)
        self.v_proj = make_linear(width, width, config, config.bias)
        self.q_proj = make_linear(width, width, config, config.bias)
        self.out_proj = make_linear(width, width, config, config.bias)
        if not config.apply_graphormer_init:
            for projection in (self.k_proj, self.v_proj, self.q_proj):
                nn.init.xavier_uniform_(projection.weight, gain=0.5**0.5)
            nn.init.xavier_uniform_(self.out_proj.weight)
            if config.bias:
                nn.init.zeros_(self.out_proj.bias)

    def forward(
        self,
        x: Tensor,
        table: Tensor,
        batch: GraphBatch,
        *,
        rows: Tensor | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """[tokens, width] to [tokens, width], or to the tokens listed in `rows`."""
        check_table(table, batch, x.shape[0], self.num_heads)
        attention = self.describe()
        # A module with a hook or an edit must see all tokens, so `rows` is then applied last.
        early = None if called_parts(attention) else rows
        out = steps.self_attention(attention, x, table, batch.layout, backend, early)
        return out if early is rows else steps.select(out, rows)

    def describe(self) -> SelfAttention:
        return describe_attention(
            q_proj=_part(self, "q_proj"),
            k_proj=_part(self, "k_proj"),
            v_proj=_part(self, "v_proj"),
            out_proj=_part(self, "out_proj"),
            dropout=_part(self, "dropout_module"),
            heads=self.num_heads,
            scale=self.scaling,
        )

    def graphormer_fast_routes(self, backend: str = "auto") -> list[tuple[str, Route]]:
        edits = _edits(self, self.describe())
        return [("", Route("steps", edits) if edits else choose(backend, next(self.parameters())))]


class GraphormerGraphEncoderLayer(nn.Module):
    """Self-attention and a feed-forward network, with pre- or post-LayerNorm."""

    def __init__(self, config: GraphormerConfig) -> None:
        super().__init__()
        width, hidden = config.embedding_dim, config.ffn_embedding_dim
        self.pre_layernorm = config.pre_layernorm
        self.dropout_module = nn.Dropout(config.dropout)
        self.activation_dropout_module = nn.Dropout(config.activation_dropout)
        self.activation_fn = activation_function(config.activation_fn)
        self.self_attn = MultiheadAttention(config)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.fc1 = make_linear(width, hidden, config)
        self.fc2 = make_linear(hidden, width, config)
        self.final_layer_norm = nn.LayerNorm(width)

    def forward(
        self,
        x: Tensor,
        table: Tensor,
        batch: GraphBatch,
        *,
        rows: Tensor | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """[tokens, width] to [tokens, width], or to the tokens listed in `rows`."""
        layer = self.describe()
        if isinstance(layer.attention, OpaqueModule):

            def attend(states: Tensor) -> Tensor:
                return self.self_attn(states, table, batch, rows=None, backend=backend)

            _, *others = layer  # Dynamo 2.6 can neither slice a NamedTuple nor trace `_replace`
            parts: list[Any] = [OpaqueModule(attend, layer.attention.reason), *others]
            layer = Layer(*parts)
        else:
            check_table(table, batch, x.shape[0], layer.attention.heads)
        # A module with a hook or an edit must see all tokens, so `rows` is then applied last.
        early = None if called_parts(layer) else rows
        out = run_layers([layer], x, table, batch.layout, backend, early)
        return out if early is rows else steps.select(out, rows)

    def describe(self) -> Layer:
        attention = _part(self, "self_attn")
        edit = edit_of(attention, MultiheadAttention)
        return describe_layer(
            attention=OpaqueModule(attention, edit) if edit else attention.describe(),
            attn_norm=_part(self, "self_attn_layer_norm"),
            fc1=_part(self, "fc1"),
            activation=_part(self, "activation_fn"),
            activation_dropout=_part(self, "activation_dropout_module"),
            fc2=_part(self, "fc2"),
            ffn_norm=_part(self, "final_layer_norm"),
            dropout=_part(self, "dropout_module"),
            pre_norm=self.pre_layernorm,
        )

    def graphormer_fast_routes(self, backend: str = "auto") -> list[tuple[str, Route]]:
        layer: Any = self.describe()
        if edits := _edits(self, layer):
            return [("", Route("steps", edits))]
        x = layer.attn_norm.weight[None].detach()
        table = x.detach().requires_grad_(torch.is_grad_enabled() and not x.is_inference())
        return [("", choose_layer(backend, layer, x, table))]


remember_forward(GraphNodeFeature)
remember_forward(GraphAttnBias)
remember_forward(MultiheadAttention)
remember_forward(GraphormerGraphEncoderLayer)
