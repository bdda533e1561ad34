"""Builds a model from a checkpoint of any host."""

import os
import re
from typing import Any

import torch
from torch import Tensor

from ..config import GraphormerConfig
from ..dialects import DIALECTS
from . import ATOM_TABLE, ELEMENTS, without_wrappers
from .skeleton import skeleton
from .sources import read_checkpoint

_ENCODER = "encoder.graph_encoder."
_HEAD_WEIGHT = "classifier.classifier.weight"
_FAIRSEQ_HEAD = {
    "encoder.embed_out.weight": _HEAD_WEIGHT,
    "encoder.lm_output_learned_bias": "classifier.lm_output_learned_bias",
}
# For each field that a shape gives: the key, the axis, and by how much the axis exceeds the field.
_SIZES = {
    "num_atoms": (ATOM_TABLE, 0, 1),
    "embedding_dim": (ATOM_TABLE, 1, 0),
    "num_in_degree": (f"{_ENCODER}graph_node_feature.in_degree_encoder.weight", 0, 0),
    "num_out_degree": (f"{_ENCODER}graph_node_feature.out_degree_encoder.weight", 0, 0),
    "num_edges": (f"{_ENCODER}graph_attn_bias.edge_encoder.weight", 0, 1),
    "num_attention_heads": (f"{_ENCODER}graph_attn_bias.edge_encoder.weight", 1, 0),
    "num_spatial": (f"{_ENCODER}graph_attn_bias.spatial_pos_encoder.weight", 0, 0),
    "ffn_embedding_dim": (f"{_ENCODER}layers.0.fc1.weight", 0, 0),
    "num_classes": (_HEAD_WEIGHT, 0, 0),
}


def rename_keys(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights under our keys, without fairseq's pooler, which no forward pass uses.

    The model may lie inside others, as under DistributedDataParallel's "module." or a
    LightningModule's attribute. Keys outside it are kept, to be reported as unexpected.
    """
    weights = {without_wrappers(key): value for key, value in weights.items()}
    table = ATOM_TABLE.removeprefix("encoder.")
    owners = [key.removesuffix(table) for key in weights if key.endswith(table)]
    if ATOM_TABLE in weights or not owners:
        owners = ["encoder."]  # any other encoder is a part of a subclass
    if len(owners) > 1:
        raise ValueError(f"there are several models, under {owners}; save the one to load alone")
    (owner,) = owners
    # An encoder that was saved without a head has no "encoder." in its keys.
    is_whole = f".{owner}".endswith(".encoder.")
    old, new = (owner.removesuffix("encoder."), "") if is_whole else (owner, "encoder.")
    renamed = {}
    for key, value in weights.items():
        full = new + key.removeprefix(old) if key.startswith(old) else f"{key} outside {old}"
        if not full.startswith("encoder.masked_lm_pooler."):
            ours = _FAIRSEQ_HEAD.get(full, full)
            renamed[full if old + ours in weights else ours] = value
    return renamed


def _sizes(weights: dict[str, Tensor]) -> dict[str, int]:
    sizes = {
        field: weights[key].shape[axis] - extra
        for field, (key, axis, extra) in _SIZES.items()
        if key in weights and weights[key].dim() == 2
    }
    per_hop = weights.get(f"{_ENCODER}graph_attn_bias.edge_dis_encoder.weight")
    if per_hop is not None and sizes.get("num_attention_heads"):
        sizes["num_edge_dis"] = per_hop.numel() // sizes["num_attention_heads"] ** 2
    return sizes


def _count_layers(weights: dict[str, Tensor]) -> int:
    pattern = re.compile(rf"{re.escape(_ENCODER)}layers\.(\d+)\.")
    return len({found[1] for key in weights if (found := pattern.match(key))})


def _structure(weights: dict[str, Tensor]) -> dict[str, Any]:
    """Fields inferred from the keys. Recorded ones take precedence, to expose missing weights."""
    multi_hop = any("edge_dis_encoder" in key for key in weights)
    return {
        "num_hidden_layers": _count_layers(weights),
        "encoder_normalize_before": f"{_ENCODER}emb_layer_norm.weight" in weights,
        "pre_layernorm": f"{_ENCODER}final_layer_norm.weight" in weights,
        "edge_type": "multi_hop" if multi_hop else "single",
    }


def _check_keys(source: object, weights: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    problems = [f"missing weight {key}" for key in expected if key not in weights]
    problems += [f"unexpected weight {key}" for key in weights if key not in expected]
    problems += [
        f"{key} has shape {list(weights[key].shape)}, not {list(value.shape)}"
        for key, value in expected.items()
        if key in weights and weights[key].shape != value.shape
    ]
    if problems:
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        only_head = all("classifier." in problem for problem in problems)
        hint = ". Pass new_head=True for a fresh output layer" if only_head else ""
        raise ValueError(f"{source}: {'; '.join(problems[:8])}{more}{hint}")


def load_model(
    cls: Any, base: Any, source: str | os.PathLike[str], new_head: bool, overrides: dict[str, Any]
) -> Any:
    checkpoint = read_checkpoint(source)
    weights = rename_keys(checkpoint.weights)
    if ATOM_TABLE not in weights:
        raise ValueError(f"{source} is not a Graphormer checkpoint: missing weight {ATOM_TABLE}")
    fields: dict[str, Any] = _structure(weights) | checkpoint.settings | _sizes(weights)
    elements = fields.pop(ELEMENTS, None)
    overrides = {k: v for k, v in overrides.items() if (k, v) != ("dialect", None)}
    if new_head:
        fields |= dict.fromkeys(("problem_type", "target_mean", "target_std"))
        fields |= dict.fromkeys(("target_names", "class_names"))
    fields |= overrides
    if "dialect" not in fields:
        raise ValueError(checkpoint.dialect_question)
    if fields["dialect"] in DIALECTS:
        fields.setdefault("spatial_pos_max", DIALECTS[fields["dialect"]].usual_spatial_pos_max)
    try:
        config = GraphormerConfig(**fields)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{source}: {error}") from None

    # Checked first, so that a wrong config cannot make us build a huge model.
    if config.num_hidden_layers > (layers := _count_layers(weights)):
        raise ValueError(
            f"{source}: num_hidden_layers is {config.num_hidden_layers}, but there are weights "
            f"for {layers} layers"
        )
    head = list(_FAIRSEQ_HEAD.values()) if new_head else []
    shapes = skeleton(cls, base, config).state_dict()
    _check_keys(source, weights | {key: shapes[key] for key in head}, shapes)

    model = cls(config)
    if elements:
        setattr(model, ELEMENTS, elements)
    if any(value.dtype == torch.float64 for value in weights.values()):
        model.double()
    fresh = model.state_dict()
    model.load_state_dict(weights | {key: fresh[key] for key in head})
    return model.eval()
