"""Turns the raw outputs of one model or several into named columns."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...config import GraphormerConfig
from ...data.graphs import Array
from ...model import Graphormer
from ..io.writers import renamed

# Models whose outputs are averaged must agree on these, where they state them.
_MEANING = ("num_classes", "problem_type", "target_names", "class_names")
_DIGITS = 8


def with_scale(model: Graphormer, mean: Any, std: Any) -> Graphormer:
    """A copy of the model with another `target_mean` and `target_std`."""
    scaled = copy.deepcopy(model)
    config = dataclasses.replace(model.config, target_mean=mean, target_std=std)
    for module in scaled.modules():
        if vars(module).get("config") == model.config:
            vars(module)["config"] = config
    return scaled


def decode(outputs: Tensor, config: GraphormerConfig) -> Array:
    """Probabilities, or values in the targets' units, from outputs before `target_mean` is added.

    Both are [molecules, num_classes]. The result is float64, in which a large mean loses nothing.
    """
    outputs = outputs.double()
    if config.target_mean is not None:
        outputs = outputs * outputs.new_tensor(config.target_std)
        outputs += outputs.new_tensor(config.target_mean)
    if config.problem_type == "multi_label_classification":
        outputs = torch.sigmoid(outputs)
    elif config.problem_type == "single_label_classification":
        outputs = torch.softmax(outputs, 1)
    return outputs.numpy()


def check_alike(sources: Sequence[object], configs: Sequence[GraphormerConfig]) -> None:
    for name in _MEANING:
        values = [getattr(config, name) for config in configs]
        if name == "problem_type":  # a model without one gives its raw outputs too
            values = [value or "regression" for value in values]
        stated = {value: source for value, source in zip(values, sources, strict=True) if value}
        if len(stated) > 1:
            found = " and ".join(f"{value!r} in {source}" for value, source in stated.items())
            raise ValueError(f"the models cannot be averaged: {name} is {found}")


class OutputColumns:
    """The columns that these models add to a table. `notes` names the last ones, which are text."""

    def __init__(self, configs: Sequence[GraphormerConfig], notes: list[str]) -> None:
        first, count = configs[0], configs[0].num_classes
        targets = next((c.target_names for c in configs if c.target_names), None)
        self._classes = next((c.class_names for c in configs if c.class_names), None)
        if self._classes:
            target = targets[0] if targets else "prediction"
            choice, outputs = [target], [f"{target}_{name}" for name in self._classes]
        else:
            numbered = ["prediction"] if count == 1 else [f"prediction_{i}" for i in range(count)]
            choice, outputs = [], list(targets or numbered)
        spreads = ["std"] if count == 1 else [f"{name}_std" for name in outputs]
        spreads = spreads if len(configs) > 1 else []
        names = renamed(choice + outputs, spreads + notes, "predicted") + spreads + notes

        # A mean that is far from zero takes up digits, so its target gets that many more.
        scales = zip(first.target_mean or [0], first.target_std or [1], strict=True)
        digits = _DIGITS + int(math.log10(max(1, *(abs(mean) / std for mean, std in scales))))
        self.digits: dict[str, int | None] = dict.fromkeys(names)
        """By name, in order: a numeric column's significant digits, or None for text."""
        self.digits |= dict.fromkeys(names[len(choice) : -len(notes)], min(digits, 17))

    def values(self, predictions: Array, *notes: Sequence[str]) -> list[Array]:
        """Each column, from predictions [models, rows, num_classes] with NaN for failed rows."""
        mean = predictions.mean(0)
        figures = np.hstack([mean, predictions.std(0)]) if len(predictions) > 1 else mean
        columns = [*figures.T.copy(), *(np.array(texts, object) for texts in notes)]
        if self._classes:
            likeliest = np.where(np.isnan(mean[:, 0]), -1, mean.argmax(1))
            columns.insert(0, np.array([*self._classes, ""], object)[likeliest])
        return columns
