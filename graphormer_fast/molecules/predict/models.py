"""Loads models from the folders that `train` writes, and from any other checkpoint."""

import copy
import dataclasses
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from ...checkpoints import MODEL_FOLDER
from ...featurization import check_ogb
from ...model import Graphormer

# In an ensemble's folder: the names of its members' folders.
ENSEMBLE_FILE = "ensemble.json"
# Beside a model's weights: the atomic numbers in its training molecules.
ELEMENTS_FILE = "elements.json"

Source = Graphormer | str | os.PathLike[str]


class Member(NamedTuple):
    name: str
    model: Graphormer
    elements: frozenset[int] | None
    """The atomic numbers that training saw, if they were recorded."""


def load_members(source: Source, dialect: str | None = None) -> list[Member]:
    """The model, or each model of an ensemble. Refuses a model for other features than OGB's."""
    if isinstance(source, Graphormer):
        check_ogb(source.config, "the model")
        return [Member("a given model", source, None)]
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"expected a Graphormer or a path, not {type(source).__name__}")
    path = Path(source).expanduser()
    if (path / ENSEMBLE_FILE).is_file():
        names = json.loads((path / ENSEMBLE_FILE).read_bytes())
        return [member for name in names for member in load_members(path / name, dialect)]
    model = Graphormer.from_pretrained(source, dialect=dialect)
    check_ogb(model.config, source)
    return [Member(str(source), model, trained_elements(path))]


def trained_elements(path: Path) -> frozenset[int] | None:
    folder = path.parent if path.is_file() else path
    for file in (folder / ELEMENTS_FILE, folder / MODEL_FOLDER / ELEMENTS_FILE):
        if file.is_file():
            return frozenset(json.loads(file.read_bytes()))
    return None


def with_scale(model: Graphormer, mean: Any, std: Any) -> Graphormer:
    """A copy of the model with another `target_mean` and `target_std`."""
    scaled = copy.deepcopy(model)
    config = dataclasses.replace(model.config, target_mean=mean, target_std=std)
    for module in scaled.modules():
        if vars(module).get("config") == model.config:
            vars(module)["config"] = config
    return scaled
