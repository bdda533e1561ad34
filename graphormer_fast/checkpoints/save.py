"""Writes Hugging Face's folder layout."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ..atomic import replacing_all
from ..config import GraphormerConfig
from ..dialects import DIALECTS
from . import ATOM_TABLE, CONFIG_FILE, ELEMENTS, FORMAT_VERSION, OWN_KEY, WEIGHTS_FILE
from .edits import snapshot


def _convert(
    config: GraphormerConfig, weights: dict[str, Tensor], dialect: str
) -> GraphormerConfig:
    """Shifts the atom table and the distance mask, to predict the same behind another collator."""
    if (config.dialect, dialect) != ("fairseq", "hf"):
        raise ValueError(
            f"dialect {config.dialect!r} cannot be converted to {dialect!r}: only 'fairseq' to "
            "'hf' keeps the predictions"
        )
    for name in ("directed_degrees", "target_mean"):
        if getattr(config, name):
            raise ValueError(f"transformers has no {name}, so its predictions would differ")
    old, new = DIALECTS[config.dialect], DIALECTS[dialect]
    shift = new.node_offset - old.node_offset
    table = weights[ATOM_TABLE]
    weights[ATOM_TABLE] = torch.cat([table[:1], table.new_zeros(shift, table.shape[1]), table[1:]])
    return dataclasses.replace(
        config,
        dialect=dialect,
        num_atoms=config.num_atoms + shift,
        spatial_pos_max=config.spatial_pos_max + new.mask_shift - old.mask_shift,
    )


def _config_text(config: GraphormerConfig, more: dict[str, Any]) -> str:
    fields = dataclasses.asdict(config)
    digest = hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16]
    fields |= {
        "model_type": "graphormer",
        "architectures": ["GraphormerForGraphClassification"],
        OWN_KEY: {"format": FORMAT_VERSION, "digest": digest} | more,
    }
    return json.dumps(fields, indent=2) + "\n"


def save_model(model: Any, base: Any, folder: str | os.PathLike[str], dialect: str | None) -> None:
    config, weights = snapshot(model, base)
    # Copies, since safetensors refuses tied weights.
    weights = {key: x.to("cpu", copy=True).contiguous() for key, x in weights.items()}
    if dialect not in (None, config.dialect):
        config = _convert(config, weights, str(dialect))
    text = _config_text(config, {key: x for key, x in vars(model).items() if key == ELEMENTS})
    target = Path(folder)
    target.mkdir(parents=True, exist_ok=True)
    # The weights are renamed first and hold a copy of their config, so a process that is killed
    # between the two renames still leaves a whole model.
    with replacing_all(target / WEIGHTS_FILE, target / CONFIG_FILE) as (weights_file, config_file):
        config_file.write_text(text, encoding="utf-8")
        # safetensors' own writer ignores the umask, and hides a full disk in an error of its own.
        weights_file.write_bytes(save(weights, metadata={"format": "pt", OWN_KEY: text}))
