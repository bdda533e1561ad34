"""The options of a training run, and the defaults that depend on the data's size."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from ...config import PRESETS

CHOICES: dict[str, Sequence[str]] = {
    "split": ("random", "scaffold"),
    "task": ("regression", "binary", "multiclass"),
    "decimal": (".", ","),
    "preset": tuple(PRESETS),
    "optimizer": ("adamw", "soap"),
    "loss": ("mae", "huber"),
    "precision": ("fp32", "bf16"),
}
# The least value of each option that is a whole number.
COUNTS = dict.fromkeys(("limit", "epochs", "batch_size", "flag_steps", "ensemble", "threads"), 1)
COUNTS |= {"seed": 0, "split_seed": 0}
AMOUNTS = ("cpu_minutes", "lr", "bias_lr", "warmup", "weight_decay", "clip", "flag_step_size")

# The default without `preset` and `init`. docs/accuracy.md has its scores.
_TUNED_RECIPE: dict[str, Any] = {
    "optimizer": "soap",
    "loss": "huber",
    "lr": 2e-3,
    "bias_lr": 0.03,
    "warmup": 0.03,
    "weight_decay": 0.05,
    "local_start": True,
    "averaging": True,
}
# The most training molecules, and for them: layers, dropout, batch size and epochs.
_SIZES = ((5_000, 4, 0.1, 32, 50), (50_000, 8, 0.0, 64, 40), (math.inf, 12, 0.0, 128, 30))
_LEAST_PATIENCE = 10
_SET_BY_THE_RUN = {"num_classes", "problem_type", "class_names", "canonical"}
_SET_BY_THE_RUN |= {"target_names", "target_mean", "target_std"}


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The flags of `graphormer-fast train`, whose --help describes them. None means "choose"."""

    targets: Sequence[str] = ()
    output: str | os.PathLike[str] = "runs/example"
    split: str = "random"
    split_column: str | None = None
    split_seed: int = 0
    task: str | None = None
    decimal: str | None = None
    limit: int | None = None
    smiles_column: str | None = None
    delimiter: str | None = None
    encoding: str | None = None

    preset: str | None = None
    init: str | os.PathLike[str] | None = None
    dialect: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    canonical: bool = True
    local_start: bool | None = None
    ensemble: int = 1

    epochs: int | None = None
    cpu_minutes: float | None = None
    batch_size: int | None = None
    optimizer: str | None = None
    loss: str | None = None
    lr: float | None = None
    bias_lr: float | None = None
    warmup: float | None = None
    weight_decay: float | None = None
    clip: float = 5.0
    flag_steps: int = 1
    flag_step_size: float = 1e-3
    seed: int = 0
    precision: str = "fp32"
    device: str | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        targets = [self.targets] if isinstance(self.targets, str) else self.targets
        object.__setattr__(self, "targets", list(map(str, targets)))
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(self, name, _checked(name, value))
        if not isinstance(self.config, dict):
            raise ValueError("--config must be a JSON object")
        if (self.warmup or 0) > 1:
            raise ValueError("--warmup must be at most 1")

    def check_none_is_ignored(self) -> None:
        """Refuses two options of which one would override the other."""
        pairs = {
            "--split or --split-column": self.split != "random" and self.split_column,
            "--preset or --init": self.preset and self.init,
            "--local-start or --init": self.local_start and self.init,
            "--epochs or --cpu-minutes": self.epochs and self.cpu_minutes,
        }
        for pair, both_given in pairs.items():
            if both_given:
                raise ValueError(f"give {pair}, not both")
        if fixed := sorted(self.config.keys() & _SET_BY_THE_RUN):
            raise ValueError(f"--config cannot set {fixed}: the labels and the other flags do")


def _checked(name: str, value: Any) -> Any:
    flag = f"--{name.replace('_', '-')}"
    if name in CHOICES and value not in CHOICES[name]:
        raise ValueError(f"{flag} must be one of {CHOICES[name]}, not {value!r}")
    if name in COUNTS:
        if not isinstance(value, Integral) or int(value) < COUNTS[name]:
            raise ValueError(f"{flag} must be a whole number from {COUNTS[name]}, not {value!r}")
        return int(value)
    if name in AMOUNTS:
        if not isinstance(value, Real) or not float(value) >= 0:
            raise ValueError(f"{flag} must be a number of 0 or more, not {value!r}")
        return float(value)
    return value


@dataclass(frozen=True, kw_only=True)
class Recipe(TrainOptions):
    """The options with every choice made. These defaults are the paper's recipe."""

    preset: str = "slim"
    local_start: bool = False
    epochs: int
    batch_size: int = 64
    optimizer: str = "adamw"
    loss: str = "mae"
    lr: float = 1e-3
    warmup: float = 0.1
    weight_decay: float = 0.01
    averaging: bool = False
    """Whether a moving average of the weights is scored and saved, in place of the last ones."""
    patience: int | None = None
    """Training stops after this many epochs without a better validation score."""


def choose_recipe(options: TrainOptions, molecules: int, task: str) -> Recipe:
    """Fills in what the options leave open, to suit this task and number of training molecules."""
    _, layers, dropout, batch_size, epochs = next(row for row in _SIZES if molecules <= row[0])
    if task != "regression":  # a class label says less than a number, and is overfitted sooner
        epochs //= 2
    chosen: dict[str, Any] = {"epochs": epochs}
    if options.epochs is None and not options.cpu_minutes:
        chosen["patience"] = max(epochs // 3, _LEAST_PATIENCE)
    given = {name: value for name, value in vars(options).items() if value is not None}
    if not (options.preset or options.init):
        chosen |= _TUNED_RECIPE | {"batch_size": batch_size}
        given["config"] = {
            "num_hidden_layers": layers,
            "attention_dropout": dropout,
            "activation_dropout": dropout,
            "pre_layernorm": True,
            "apply_graphormer_init": False,
        } | options.config
    return Recipe(**chosen | given)
