"""What a model is trained for: each task's head, loss and scores.

Labels are [graphs, targets] in float64, with NaN for a missing one. A multiclass label is its
class's index. Predictions are [graphs, outputs]: probabilities, or values in the targets' units.
"""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import Tensor

from ...data.graphs import Array

# Where the Huber loss turns from square to linear, in standard deviations of the target.
_HUBER_DELTA = 0.5

Scores = dict[str, dict[str, float]]


@dataclass
class Task(ABC):
    targets: list[str]
    train_labels: Array

    name: ClassVar[str]
    metric: ClassVar[str]
    """The validation score that chooses the epoch."""

    @abstractmethod
    def config_fields(self) -> dict[str, Any]:
        """The fields of a `GraphormerConfig` that describe the head."""

    @abstractmethod
    def summed_loss(self, outputs: Tensor, y: Tensor, kind: str) -> Tensor:
        """The sum over the labels that are present. `y` is from `encode`; `kind` is --loss."""

    @abstractmethod
    def _score_target(self, predictions: Array, y: Array) -> dict[str, float]:
        """Those of one target's scores that these labels define."""

    def encode(self, labels: Array) -> Tensor:
        """The labels as the model learns them, in float32."""
        return torch.from_numpy(labels.astype(np.float32))

    def initial_bias(self) -> float:
        return 0

    def baseline(self) -> Array:
        """[outputs]: the trivial prediction, which is the mean over the training labels."""
        return np.nanmean(self.train_labels, axis=0)

    def scores(self, predictions: Array, labels: Array) -> Scores:
        """By target, then by metric."""
        by_target = np.split(predictions, len(self.targets), axis=1)
        scores = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # scikit-learn warns of classes that a split lacks
            for i, (target, y) in enumerate(zip(self.targets, labels.T, strict=True)):
                known = ~np.isnan(y)
                found = self._score_target(by_target[i][known], y[known]) if known.any() else {}
                scores[target] = {"labels": int(known.sum())} | found
        return scores


class Regression(Task):
    name, metric = "regression", "MAE"

    @cached_property
    def _scale(self) -> tuple[Array, Array]:
        # Rounding gives a constant target a tiny deviation, which must not become its unit.
        varies = np.nanmax(self.train_labels, axis=0) > np.nanmin(self.train_labels, axis=0)
        return self.baseline(), np.where(varies, np.nanstd(self.train_labels, axis=0), 1)

    def config_fields(self) -> dict[str, Any]:
        # The saved model undoes the scaling of `encode`, and so predicts in the targets' units.
        return {
            "num_classes": len(self.targets),
            "problem_type": "regression",
            "target_mean": self._scale[0],
            "target_std": self._scale[1],
        }

    def encode(self, labels: Array) -> Tensor:
        mean, std = self._scale
        return super().encode((labels - mean) / std)

    def summed_loss(self, outputs: Tensor, y: Tensor, kind: str) -> Tensor:
        delta = _HUBER_DELTA if kind == "huber" else 0
        losses = F.smooth_l1_loss(outputs, y.nan_to_num(), reduction="none", beta=delta)
        return (losses * ~y.isnan()).sum()

    def _score_target(self, predictions: Array, y: Array) -> dict[str, float]:
        scores = {
            "MAE": metrics.mean_absolute_error(y, predictions),
            "RMSE": metrics.root_mean_squared_error(y, predictions),
        }
        return scores | {"R2": metrics.r2_score(y, predictions)} if np.ptp(y) > 0 else scores


class Binary(Task):
    name, metric = "binary", "ROC-AUC"

    def config_fields(self) -> dict[str, Any]:
        return {"num_classes": len(self.targets), "problem_type": "multi_label_classification"}

    def initial_bias(self) -> float:
        # Left to learn a rare class's odds, the head saturates and training stalls for epochs.
        return float(torch.tensor(np.nanmean(self.train_labels)).logit(1e-6))

    def summed_loss(self, outputs: Tensor, y: Tensor, kind: str) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(outputs, y.nan_to_num(), reduction="none")
        return (losses * ~y.isnan()).sum()

    def _score_target(self, predictions: Array, y: Array) -> dict[str, float]:
        if np.ptp(y) == 0:
            return {}
        return {
            "ROC-AUC": metrics.roc_auc_score(y, predictions[:, 0]),
            "average precision": metrics.average_precision_score(y, predictions[:, 0]),
        }


@dataclass
class Multiclass(Task):
    classes: list[str]

    name, metric = "multiclass", "loss"  # an accuracy would tie over many epochs

    def config_fields(self) -> dict[str, Any]:
        return {
            "num_classes": len(self.classes),
            "problem_type": "single_label_classification",
            "class_names": self.classes,
        }

    def baseline(self) -> Array:
        known = self.train_labels[~np.isnan(self.train_labels)].astype(int)
        return np.bincount(known, minlength=len(self.classes)) / len(known)

    def summed_loss(self, outputs: Tensor, y: Tensor, kind: str) -> Tensor:
        classes = y[:, 0].nan_to_num(-1).long()
        return F.cross_entropy(outputs, classes, ignore_index=-1, reduction="sum")

    def _score_target(self, predictions: Array, y: Array) -> dict[str, float]:
        guess = predictions.argmax(1)
        scores = {
            "balanced accuracy": metrics.balanced_accuracy_score(y, guess),
            "accuracy": metrics.accuracy_score(y, guess),
            "macro F1": metrics.f1_score(y, guess, average="macro"),
        }
        if len(self.classes) == 2 and np.ptp(y) > 0:
            scores["ROC-AUC"] = metrics.roc_auc_score(y, predictions[:, 1])
        return scores
