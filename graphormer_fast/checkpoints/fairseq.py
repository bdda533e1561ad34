"""Reads config fields from the command-line options that a fairseq checkpoint records."""

from collections.abc import Iterable
from typing import Any

from ..config import OGB
from .unpickle import unwrap

# fairseq's option for each config field.
_OPTIONS = {
    "num_hidden_layers": "encoder_layers",
    "multi_hop_max_dist": "multi_hop_max_dist",
    "spatial_pos_max": "spatial_pos_max",
    "edge_type": "edge_type",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "act_dropout",
    "activation_fn": "activation_fn",
    "pre_layernorm": "pre_layernorm",
    "encoder_normalize_before": "encoder_normalize_before",
    "apply_graphormer_init": "apply_graphormer_init",
}
# How the names of OGB's molecule data sets begin.
_OGB_MOLECULES = ("ogbg-mol", "pcqm4m")


def _feature_set(options: dict[str, Any]) -> str | None:
    source, name = options.get("dataset_source"), options.get("dataset_name")
    # A user's own data set leaves dataset_source at its default.
    if not source or options.get("user_data_dir"):
        return None
    if source == "smiles" or str(name).startswith(_OGB_MOLECULES):
        return OGB
    return f"{source}:{name}" if name else str(source)


def read_settings(content: dict[str, Any], keys: Iterable[str]) -> tuple[dict[str, Any], bool]:
    """The config fields that the file proves, and whether it records the model's options.

    `keys` are those of its state dict.
    """
    cfg = unwrap(content.get("cfg"))
    cfg = cfg if isinstance(cfg, dict) else {}
    flat, task, model = (
        section if isinstance(section, dict) else {}
        for section in map(unwrap, [content.get("args"), cfg.get("task"), cfg.get("model")])
    )
    options = {name: unwrap(value) for name, value in (flat | task | model).items()}
    settings = {field: options.get(name) for field, name in _OPTIONS.items()}
    settings["feature_set"] = _feature_set(options)
    if flat or model:
        settings["directed_degrees"] = False
        if not any("edge_dis_encoder" in key for key in keys):
            settings["dialect"] = "fairseq"  # without multi-hop edges, the two path rules agree
        elif "pre_layernorm" not in options:
            settings["dialect"] = "fairseq-legacy"  # that option is three months older than the fix
    return {name: x for name, x in settings.items() if x is not None}, bool(flat or model)
