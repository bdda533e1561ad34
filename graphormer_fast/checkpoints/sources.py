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
from . import CONFIG_FILE, FORMAT_VERSION, MODEL_FOLDER, OWN_KEY, WEIGHTS_FILE
from .unpickle import load_inert, unwrap

_PICKLED_WEIGHTS = "pytorch_model.bin"
# fairseq's argument for each config field.
_FAIRSEQ_ARGUMENTS = {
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
# The data sets of fairseq's source "ogb" that hold molecules.
_OGB_MOLECULES = ("ogbg-mol", "pcqm4m")


@dataclasses.dataclass
class Checkpoint:
    weights: dict[str, Tensor]
    settings: dict[str, Any]
    """Config fields. `dialect` is among them only if the files prove it."""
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


def _read_folder(folder: Path) -> Checkpoint:
    weights, metadata = _folder_weights(folder)
    path = folder / CONFIG_FILE
    fields = _read_json(path) if path.exists() or OWN_KEY not in metadata else {}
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

    settings = {
        f.name: fields[f.name] for f in dataclasses.fields(GraphormerConfig) if f.name in fields
    }
    if "feature_set" not in fields and OWN_KEY in fields and _is_in_run(folder):
        settings["feature_set"] = OGB  # `train` has always used it, but did not always record it
    if OWN_KEY in fields and "transformers_version" not in fields:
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


def _fairseq_feature_set(arguments: dict[str, Any]) -> str | None:
    source, name, own_data = (
        unwrap(arguments.get(key)) for key in ("dataset_source", "dataset_name", "user_data_dir")
    )
    if not source or own_data:  # a user's own data set leaves dataset_source at its default
        return None
    if source == "smiles" or str(name).startswith(_OGB_MOLECULES):
        return OGB
    return f"{source}:{name}" if name else str(source)


def _read_fairseq(path: Path) -> Checkpoint:
    with _reading(path):
        content = load_inert(path)
        if not isinstance(content, dict):
            raise ValueError("it holds no state dict")
        weights = _state_dict(content.get("model", content))
    if any(key.startswith("classifier.") for key in weights):
        raise ValueError(f"{path} has transformers' keys; pass the folder with its {CONFIG_FILE}")
    cfg = unwrap(content.get("cfg"))
    cfg = cfg if isinstance(cfg, dict) else {}
    flat, task, model = (
        section if isinstance(section, dict) else {}
        for section in map(unwrap, [content.get("args"), cfg.get("task"), cfg.get("model")])
    )
    arguments, model_arguments = flat | task | model, flat | model
    settings = {
        field: value
        for field, name in _FAIRSEQ_ARGUMENTS.items()
        if (value := unwrap(arguments.get(name))) is not None
    }
    settings |= {"directed_degrees": False, "feature_set": _fairseq_feature_set(arguments)}
    if not any("edge_dis_encoder" in key for key in weights):
        settings["dialect"] = "fairseq"  # without multi-hop edges, the two path rules agree
    elif model_arguments and "pre_layernorm" not in arguments:
        settings["dialect"] = "fairseq-legacy"  # that option is three months older than the fix
    question = (
        f"{path} does not show which path rule it was trained with. Pass dialect= (--dialect): "
        "'fairseq' if get_all_edges in the training code's algos.pyx tests `k == -1`, as in "
        "microsoft/Graphormer since June 2022, or 'fairseq-legacy' if it tests `k == 0`. "
        "Without that code, take the one that reproduces the checkpoint's validation score"
    )
    if not model_arguments:
        question += (
            ". It records no options either, so also pass activation_fn, multi_hop_max_dist and "
            "spatial_pos_max unless they were 'gelu', 5 and 1024"
        )
    if settings["feature_set"] not in (None, OGB):
        question += f". It takes {settings['feature_set']!r} features, not OGB's of molecules"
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
        return _read_fairseq(path)
    is_hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
    if is_hub_id and not path.parent.exists() and path.suffix not in (".pt", ".bin"):
        return _read_folder(_download(str(source)))
    raise FileNotFoundError(f"{source} does not exist")
