"""Finds a checkpoint's weights, and the settings that its tensors cannot show."""

import dataclasses
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from ..config import OGB, GraphormerConfig
from . import (
    CONFIG_FILE,
    ELEMENTS,
    FORMAT_VERSION,
    MODEL_FOLDER,
    OWN_KEY,
    WEIGHTS_FILE,
    fairseq,
    trainer,
)
from .unpickle import load_inert, unwrap

_PICKLED_WEIGHTS = "pytorch_model.bin"
# Where fairseq, Lightning and PyTorch's tutorials put the state dict.
_WEIGHT_ENTRIES = ("model", "state_dict", "model_state_dict")
_FIND_PATH_RULE = (
    "For microsoft/Graphormer and its forks, look at get_all_edges in the training code's "
    "algos.pyx: `k == -1` is the path rule 'fairseq', and `k == 0` is 'fairseq-legacy'. Without "
    "that code, take the one that reproduces the checkpoint's validation score"
)


@dataclasses.dataclass
class Checkpoint:
    weights: dict[str, Tensor]
    settings: dict[str, Any]
    """Config fields and ELEMENTS. `dialect` is among them only if the files prove it."""
    dialect_question: str = ""
    """The error for a user who has to name the dialect, and did not."""


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{path} is truncated or not a checkpoint: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    with _reading(path):
        return dict(json.loads(path.read_bytes()))


def _state_dict(content: Any) -> dict[str, Tensor]:
    if not isinstance(content, dict) or not content:
        raise ValueError("it holds no state dict")
    for key, value in content.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise ValueError(f"its entry {key!r} is not a tensor")
    return dict(content)


def _read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with _reading(path):
        if path.suffix != ".safetensors":
            return _state_dict(load_inert(path)), {}
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}


def _folder_weights(folder: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    for name in (WEIGHTS_FILE, _PICKLED_WEIGHTS):
        if (folder / name).is_file():
            return _read_weights(folder / name)
        if (index := folder / f"{name}.index.json").is_file():
            weights: dict[str, Tensor] = {}
            for shard in sorted(set(_read_json(index).get("weight_map", {}).values())):
                weights |= _read_weights(folder / Path(shard).name)[0]
            return weights, {}
    raise FileNotFoundError(f"{folder} has neither {WEIGHTS_FILE} nor {_PICKLED_WEIGHTS}")


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(GraphormerConfig)]
    stored = fields | fields.get(OWN_KEY, {})
    return {name: stored[name] for name in (*names, ELEMENTS) if name in stored}


def _read_state_dict(path: Path, weights: dict[str, Tensor]) -> Checkpoint:
    """Weights that come without a config file, and without fairseq's options."""
    for key in weights:
        if key.endswith(trainer.CONFIG_KEY):
            return Checkpoint(weights, _settings(trainer.decode(weights.pop(key))))
    question = (
        f"{path} holds weights without a config. Pass its fields, as in **config.to_dict(): at "
        "least dialect= (--dialect), and those that are not the default and that no shape shows, "
        "such as activation_fn, multi_hop_max_dist, spatial_pos_max and target_mean. The dialect "
        f"is 'hf' for transformers, and by default 'fairseq' for graphormer_fast. {_FIND_PATH_RULE}"
    )
    from_fairseq = any("embed_out" in key or "masked_lm_pooler" in key for key in weights)
    return Checkpoint(weights, {"directed_degrees": False} if from_fairseq else {}, question)


def _read_folder(folder: Path) -> Checkpoint:
    weights, metadata = _folder_weights(folder)
    path = folder / CONFIG_FILE
    from_trainer = any(key.endswith(trainer.CONFIG_KEY) for key in weights)
    if from_trainer or not (path.exists() or OWN_KEY in metadata):
        return _read_state_dict(folder, weights)
    fields = _read_json(path) if path.exists() else {}
    if OWN_KEY in metadata:
        with _reading(folder / WEIGHTS_FILE):
            embedded = dict(json.loads(metadata[OWN_KEY]))
        if embedded.get(OWN_KEY) != fields.get(OWN_KEY):
            warnings.warn(f"{path} is not the weights' own; using the copy in them", stacklevel=5)
            fields = embedded
    if fields.get("model_type", "graphormer") != "graphormer":
        raise ValueError(f"{path} describes a {fields['model_type']!r} model, not a Graphormer")
    if fields.get(OWN_KEY, {}).get("format", 0) > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer graphormer-fast; upgrade to read it")
    for name in ("q_noise", "share_input_output_embed"):
        if fields.get(name):
            raise ValueError(f"{path}: {name} = {fields[name]!r} is not supported")

    settings = _settings(fields)
    if OWN_KEY in fields and "transformers_version" not in fields:
        if "feature_set" not in fields and _is_in_run(folder):
            settings["feature_set"] = OGB  # `train` always used it, but did not always record it
        return Checkpoint(weights, {"dialect": "fairseq", "directed_degrees": False} | settings)
    # transformers masks at its collator's setting, whatever its config says.
    settings.pop("spatial_pos_max", None)
    settings["directed_degrees"] = settings.get("directed_degrees") or False
    if (before := settings.pop("dialect", "hf")) == "hf":
        return Checkpoint(weights, settings | {"dialect": "hf"})
    question = (
        f"transformers saved {folder} from a {before!r} model, so its dialect is unknown. Pass "
        f"dialect='hf' (--dialect hf) if it was last trained with transformers' collator, and "
        f"{before!r} otherwise"
    )
    return Checkpoint(weights, settings, question)


def _is_in_run(folder: Path) -> bool:
    folder = folder.resolve()
    return folder.name == MODEL_FOLDER and (folder.parent / "history.json").is_file()


def _read_file(path: Path) -> Checkpoint:
    """A file from fairseq or Lightning, or a state dict, alone or in a dict of other things."""
    if path.suffix == ".safetensors":
        weights, metadata = _read_weights(path)
        if OWN_KEY in metadata:
            fields = json.loads(metadata[OWN_KEY])
            return Checkpoint(weights, _settings(fields))
        return _read_state_dict(path, weights)
    with _reading(path):
        content = load_inert(path)
        if not isinstance(content, dict):
            raise ValueError("it holds no state dict")
        weights = _state_dict(next((content[k] for k in _WEIGHT_ENTRIES if k in content), content))
    # Lightning's `save_hyperparameters` stores the arguments of the module's constructor.
    stored = content.get("hyper_parameters")
    configs = [
        unwrap(value)
        for value in (stored.values() if isinstance(stored, dict) else [stored])
        if getattr(value, "origin", "") == f"{GraphormerConfig.__module__}.GraphormerConfig"
    ]
    if len(configs) == 1:
        return Checkpoint(weights, _settings(configs[0]))
    settings, has_model_options = fairseq.read_settings(content, weights)
    if not has_model_options:
        bare = _read_state_dict(path, weights)
        return dataclasses.replace(bare, settings=settings | bare.settings)
    question = (
        f"{path} does not show which path rule it was trained with, so pass dialect= (--dialect). "
        + _FIND_PATH_RULE
    )
    if settings.get("feature_set", OGB) != OGB:
        question += f". It was trained on {settings['feature_set']!r} features, not on OGB's"
    return Checkpoint(weights, settings, question)


def _download(hub_id: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise FileNotFoundError(
            f"{hub_id} does not exist here. If it is a hub id: pip install huggingface_hub"
        ) from error
    try:
        folder = Path(
            snapshot_download(hub_id, allow_patterns=[CONFIG_FILE, "model*.safetensors*"])
        )
        if not any(folder.glob("model*.safetensors")):
            folder = Path(snapshot_download(hub_id, allow_patterns=[CONFIG_FILE, "pytorch_model*"]))
    except OSError as error:
        raise FileNotFoundError(f"{hub_id} is neither here nor on the hub: {error}") from error
    return folder


def read_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    path = Path(source).expanduser()
    if path.is_dir():
        is_run = (path / MODEL_FOLDER / WEIGHTS_FILE).is_file() and not (
            path / CONFIG_FILE
        ).exists()
        return _read_folder(path / MODEL_FOLDER if is_run else path)
    if path.is_file():
        if path.name in (CONFIG_FILE, WEIGHTS_FILE, _PICKLED_WEIGHTS):
            return _read_folder(path.parent)
        return _read_file(path)
    is_hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
    if is_hub_id and not path.parent.exists() and path.suffix not in (".pt", ".bin"):
        return _read_folder(_download(str(source)))
    raise FileNotFoundError(f"{source} does not exist")
