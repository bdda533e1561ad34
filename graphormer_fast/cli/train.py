"""Trains a model on a file of molecules. Run the same command again to resume."""

import argparse
import dataclasses
import json
from typing import Any

from ..molecules.train.options import AMOUNTS, CHOICES, COUNTS, TrainOptions
from .common import add_reader_flags

_GROUPS = {
    "the data": {
        "targets": "the columns to learn; an empty cell is a missing label",
        "output": "the run's folder (default: runs/example)",
        "split": "80/10/10, with no molecule or no scaffold in two splits (default: random)",
        "split_column": "a column whose cells say train, valid or test",
        "split_seed": "draws the random split (default: 0)",
        "task": "default: chosen by the labels",
        "decimal": "the labels' decimal mark (default: chosen by their cells)",
        "limit": "use only this many rows",
    },
    "the model (default: one that suits the number of molecules)": {
        "preset": "one of the paper's models, which the paper's recipe then trains",
        "init": "fine-tune this checkpoint, with a new head",
        "dialect": "the rule that --init was trained with; see docs/checkpoints.md",
        "config": 'fields of GraphormerConfig as JSON, such as {"dropout": 0.1}',
        "canonical": "order the atoms canonically, so that spelling has no effect (default: yes)",
        "local_start": "let most heads begin by attending to nearby atoms",
        "ensemble": "train this many models on one split, with consecutive seeds",
    },
    "the training (docs/command-line.md lists the defaults)": {
        "epochs": "train for exactly this many (default: stop when validation no longer improves)",
        "cpu_minutes": "train for this much CPU time instead, summed over the threads",
        "batch_size": "molecules per update, over all processes",
        "optimizer": "for the weights of the linear layers",
        "loss": "for regression",
        "lr": "the peak learning rate",
        "bias_lr": "a separate peak learning rate for the attention bias's tables; 0 for none",
        "warmup": "the share of the training in which the learning rate rises",
        "weight_decay": "as in AdamW",
        "clip": "the largest gradient norm",
        "flag_steps": "FLAG's number of ascent steps; 1 turns FLAG off",
        "flag_step_size": "the size of FLAG's ascent steps",
        "seed": "draws the initial weights, the order of the rows and dropout (default: 0)",
        "precision": "bf16 trains under autocast (default: fp32)",
        "device": "default: this process's GPU if there is one, or else cpu",
        "threads": "default: torch's choice",
    },
}
_SPECIAL: dict[str, dict[str, Any]] = {
    "targets": {"nargs": "+", "metavar": "COLUMN"},
    "decimal": {"metavar": "MARK"},
    "config": {"type": json.loads, "metavar": "JSON"},
    "canonical": {"action": argparse.BooleanOptionalAction},
    "local_start": {"action": argparse.BooleanOptionalAction},
    **{name: {"type": int, "metavar": "N"} for name in COUNTS},
    **{name: {"type": float, "metavar": "X"} for name in AMOUNTS},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = "CSV, TSV, SDF, Parquet or .xlsx (default: logP of the NCI sample in RDKit)"
    parser.add_argument("file", nargs="?", help=formats)
    for title, flags in _GROUPS.items():
        group = parser.add_argument_group(title)
        for name, text in flags.items():
            choices: dict[str, Any] = {"choices": CHOICES[name]} if name in CHOICES else {}
            flag = f"--{name.replace('_', '-')}"
            group.add_argument(flag, help=text, **_SPECIAL.get(name, {}) | choices)
    add_reader_flags(parser)


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as the keywords of `TrainOptions`."""
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(TrainOptions)}
    return {name: value for name, value in values.items() if value is not None}


def run(args: argparse.Namespace) -> int:
    from ..molecules.train.run import train  # the other commands need no scikit-learn

    train(args.file, **given_options(args))
    return 0
