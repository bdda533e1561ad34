"""Gets the config into the folders that transformers' `Trainer` writes.

Of a model that is no `PreTrainedModel`, the Trainer saves only the tensors of `state_dict()`, and
calls no hook. So the state dict has one more tensor, the config as JSON, but only when the Trainer
asks for it. Every other caller gets exactly the keys of transformers' Graphormer.
"""

import json
import traceback
from typing import Any

import torch
from torch import Tensor

from ..config import GraphormerConfig

CONFIG_KEY = "graphormer_fast_config"


def is_saving() -> bool:
    """Whether `Trainer.save_model`, which also writes its checkpoints, is among the callers."""
    return any(
        frame.f_code.co_name == "save_model"
        and frame.f_globals.get("__name__") == "transformers.trainer"
        for frame, _ in traceback.walk_stack(None)
    )


def encode(config: GraphormerConfig) -> Tensor:
    return torch.tensor(list(config.to_json_string().encode()), dtype=torch.uint8, device="cpu")


def decode(tensor: Tensor) -> dict[str, Any]:
    return dict(json.loads(bytes(tensor.tolist())))
