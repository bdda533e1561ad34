"""Resumes the runs that version 0.1 began. Nothing else needs this file.

Such a run goes on as it began: with that version's defaults, splits and classes. Its resume.pt
holds its options under "recipe" and, except in the first format, a digest under "data".
"""

import ast
import dataclasses
import functools
import hashlib
import json
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ...checkpoints import CONFIG_FILE, MODEL_FOLDER
from ...data.graphs import Array
from .dataset import Dataset, Rules
from .labels import is_missing, read_classes
from .options import Recipe, TrainOptions
from .splits import SHARES, TRAIN, VALID, split_by_scaffold, text_key
from .targets import pose_task

NOTE = (
    "this run was begun by version 0.1, and keeps its split, in which a repeated molecule may be "
    "in both train and test. That version recorded no digest of the structures or of --init"
)
_DEFAULTS = vars(Recipe(epochs=5, decimal="."))
# A recipe leaves these out where they have these values.
_UNSTATED = {
    "split": "random",
    "canonical": False,
    "cpu_minutes": None,
    "optimizer": "adamw",
    "loss": "mae",
    "bias_lr": None,
    "local_start": False,
    "ensemble": 1,
}


def is_earlier_run(state: dict[str, Any]) -> bool:
    return "recipe" in state


def earlier_options(
    state: dict[str, Any], options: TrainOptions, data: Any
) -> tuple[TrainOptions, Rules] | None:
    """The options and rules that the run began with, or None if `options` are other ones."""
    stored = _UNSTATED | ast.literal_eval(state["recipe"])
    given = _DEFAULTS | {name: x for name, x in vars(options).items() if x is not None}
    file = data if data is None or isinstance(data, str | os.PathLike) else "columns in memory"
    given |= {"file": file, "targets": options.targets or None, "split_seed": options.seed}
    given |= {k: os.fspath(x) for k, x in given.items() if isinstance(x, os.PathLike)}
    if "data" not in state:  # the first format had no canonical order
        given["canonical"] = False
    if options.init and (config := Path(options.output, MODEL_FOLDER, CONFIG_FILE)).exists():
        given["dialect"] = json.loads(config.read_bytes())["dialect"]  # which that version guessed
    if any(given.get(name, value) != value for name, value in stored.items()):
        return None
    given["targets"] = options.targets
    rules = Rules(
        scaffold_key=_scaffold_key,
        assign_splits=_assign_splits,
        # The first format took -1 and 1 for amounts.
        pose_task=functools.partial(
            pose_task, classes_of=_classes, signs="data" in state, strict=False
        ),
    )
    return dataclasses.replace(options, **{k: given[k] for k in vars(options)}), rules


def has_same_data(state: dict[str, Any], data: Dataset) -> bool:
    digest = hashlib.sha256()
    for rows in data.splits.values():
        digest.update(repr([data.graphs[i]["num_nodes"] for i in rows]).encode())
        digest.update(data.labels[rows].astype(np.float32).tobytes())
    return bool(state.get("data", digest.hexdigest()) == digest.hexdigest())


def _scaffold_key(mol: Any) -> int:
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    return text_key(MurckoScaffoldSmiles(mol=mol))


def _assign_splits(
    molecules: Array, scaffolds: Array | None, given: Array | None, seed: int
) -> tuple[Array, list[str]]:
    random = np.random.default_rng(seed)
    if given is not None:
        split = given
    elif scaffolds is not None:
        split = split_by_scaffold(scaffolds)
    else:
        split = random.choice(len(SHARES), len(molecules), p=SHARES)
    if VALID not in split:
        train = np.flatnonzero(split == TRAIN)
        split[random.choice(train, math.ceil(len(train) * SHARES[VALID]), replace=False)] = VALID
    return split, [NOTE]


def _classes(cells: Collection[str], decimal: str) -> dict[str, str | None]:
    """Each cell by itself: "-" was always missing, and letter case told classes apart."""
    return {x: None if is_missing(x) else read_classes([x], decimal)[x] for x in cells}
