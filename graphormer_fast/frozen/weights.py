"""Reads a `Graphormer`'s weights into the form that csrc/frozen/model.h takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._native import C
from ..dialects import DIALECTS, PADDING_SHIFT
from ..model import Graphormer
from ..modules import GraphormerGraphEncoderLayer
from ..ops.description import (
    PLAIN_TENSORS,
    Norm,
    OpaqueModule,
    called_parts,
    describe_activation,
    describe_dropout,
    describe_linear,
    describe_norm,
    edit_of,
    hook_on,
)
from .layers import PackedLayer, copied, copied_linear, copied_norm, pack_layer, refusal
from .packing import Packed, pack

_HOMES = {kind.__module__ for kind in (Graphormer, GraphormerGraphEncoderLayer, nn.Module)}


class Weights(NamedTuple):
    atoms: Tensor
    in_degrees: Tensor
    out_degrees: Tensor
    vnode: Tensor
    embed_scale: float
    embed_norm: Norm | None

    edges: Tensor
    distances: Tensor
    hop_weights: Tensor | None
    vnode_bias: Tensor
    distance_shift: int
    first_masked_distance: int
    vnode_distance: int

    layers: list[PackedLayer]

    transform: Packed
    activation: str
    head_norm: Norm
    classifier: Packed
    classes: int


class _Reader:
    """Reads a model's submodules, and refuses by name any whose `forward` cannot be skipped."""

    def __init__(self, model: Graphormer) -> None:
        self._names = {id(module): name or "the model" for name, module in model.named_modules()}

    def name(self, part: Any) -> str:
        return self._names.get(id(part), repr(part))

    def container(self, module: Any, *methods: str) -> Any:
        """Checks that a module has no hook, and does not override `forward` or these methods."""
        if reason := hook_on(module):
            raise refusal(self.name(module), reason)
        for method in ("__call__", "forward", *methods):
            home = getattr(getattr(module, method, None), "__globals__", {}).get("__name__")
            if home not in _HOMES:
                raise refusal(self.name(module), f"has a {method} of its own")
        return module

    def part(self, module: Any, describe: Callable[[Any], Any]) -> Any:
        described = describe(module)
        if isinstance(described, OpaqueModule):
            raise refusal(self.name(module), described.reason)
        return described

    def table(self, module: Any) -> Tensor:
        reason = (
            edit_of(module, nn.Embedding)
            or (module.max_norm is not None and "has a max_norm")
            or (type(module.weight) not in PLAIN_TENSORS and "has a weight that is no plain tensor")
        )
        if reason:
            raise refusal(self.name(module), reason)
        return copied(module.weight)

    def norm(self, module: Any) -> Norm:
        return copied_norm(self.part(module, describe_norm))

    def linear(self, module: Any) -> tuple[Tensor, Tensor]:
        return copied_linear(self.part(module, describe_linear))

    def layer(self, module: Any, format: str) -> PackedLayer:
        if reason := edit_of(module, GraphormerGraphEncoderLayer):
            raise refusal(self.name(module), reason)
        layer = module.describe()
        for part, called in called_parts(layer):
            name = self._names.get(id(called.module), f"{self.name(module)}'s {part}")
            raise refusal(name, called.reason)
        return pack_layer(layer, format)


def pack_model(model: Graphormer, format: str) -> Weights:
    """Packs the layers in `format`. The rest is too small to matter, and stays in fp32."""
    read = _Reader(model)
    config = read.container(model, "encode", "readout", "head").config
    head, classifier = read.container(model.encoder), read.container(model.classifier)
    encoder = read.container(head.graph_encoder, "embed")
    nodes, bias = map(read.container, (encoder.graph_node_feature, encoder.graph_attn_bias))
    read.part(encoder.dropout_module, describe_dropout)

    edges, hop_weights = read.table(bias.edge_encoder), None
    if bias.edge_type == "multi_hop":
        hops, heads = bias.multi_hop_max_dist, edges.shape[1]
        hop_weights = read.table(bias.edge_dis_encoder)[: hops * heads**2].view(hops, heads, heads)
        hop_weights = hop_weights.clone()

    weight, shift = read.linear(classifier.classifier)
    shift = shift + copied(classifier.lm_output_learned_bias)
    if config.target_mean is not None:
        std, mean = weight.new_tensor([config.target_std, config.target_mean])
        weight, shift = weight * std[:, None], shift * std + mean

    return Weights(
        atoms=read.table(nodes.atom_encoder),
        in_degrees=read.table(nodes.in_degree_encoder),
        out_degrees=read.table(nodes.out_degree_encoder),
        vnode=read.table(nodes.graph_token).squeeze(0),
        embed_scale=1.0 if encoder.embed_scale is None else float(encoder.embed_scale),
        embed_norm=None if encoder.emb_layer_norm is None else read.norm(encoder.emb_layer_norm),
        edges=edges,
        distances=read.table(bias.spatial_pos_encoder),
        hop_weights=hop_weights,
        vnode_bias=read.table(bias.graph_token_virtual_distance).squeeze(0),
        distance_shift=PADDING_SHIFT,
        first_masked_distance=bias.config.spatial_pos_max - DIALECTS[config.dialect].mask_shift,
        vnode_distance=C.VNODE_DISTANCE,
        layers=[read.layer(layer, format) for layer in encoder.layers],
        transform=pack(*read.linear(head.lm_head_transform_weight), "fp32"),
        activation=read.part(head.activation_fn, describe_activation),
        head_norm=read.norm(head.layer_norm),
        classifier=pack(weight, shift, "fp32"),
        classes=len(weight),
    )
