"""From a file's rows to labelled graphs in three splits, and the task that the labels pose."""

import argparse
import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.graphs import Array
from .chem import Graph, to_graph
from .io.files import MoleculeFile, example_molecules
from .labels import class_order, read_class, read_number
from .tasks import Binary, Multiclass, Regression, Task

SPLITS = ("train", "valid", "test")
_SHARES = (0.8, 0.1, 0.1)
_SPELLINGS = {"training": "train", "val": "valid", "validation": "valid", "testing": "test"}
# Up to this many whole numbers may well be classes.
_FEW_VALUES = 10


@dataclass
class Dataset:
    splits: dict[str, list[Graph]]
    """Each graph has its labels under "y"."""
    task: Task
    notes: list[str]
    """What was decided for the user, and why."""


def load_dataset(
    args: argparse.Namespace,
    signs_are_binary: bool = True,
    featurise: Callable[[Any, bool, str], Graph] = to_graph,
) -> Dataset:
    from rdkit.Chem import Crippen

    table = MoleculeFile.from_flags(args.file, args) if args.file else example_molecules()
    columns = [table.column(name) for name in args.targets] if args.file else []
    targets = [table.columns[i] for i in columns] or ["logP"]
    if len(set(targets)) < len(targets):
        raise ValueError(f"--targets names a column twice: {targets}")
    if args.task == "multiclass" and len(columns) != 1:
        raise ValueError("--task multiclass takes one column in --targets")
    split_column = table.column(args.split_column) if args.split_column else None
    read_label: Callable[[str, str], Any] = read_class if args.task == "multiclass" else read_number

    graphs, labels, keys, skipped = [], [], [], Counter[str]()
    for row in itertools.islice(table, args.limit):
        where = f"{table.path.name}, line {row.line}"
        try:
            mol = row.mol()
            graph = featurise(mol, args.canonical, row.molecule)
        except ValueError as error:
            print(f"skipping {where}: {error}", file=sys.stderr)
            skipped["no valid molecule"] += 1
            continue
        if split_column is None:
            keys.append(_scaffold(mol) if args.split == "scaffold" else "")
        elif read_class(row.cells[split_column], ".") is None:
            skipped["an empty split cell"] += 1
            continue
        else:
            keys.append(_split_name(row.cells[split_column], where))
        graphs.append(graph)
        labels.append([] if args.file else [Crippen.MolLogP(mol)])
        for i in columns:
            try:
                labels[-1].append(read_label(row.cells[i], args.decimal))
            except ValueError as error:
                raise ValueError(f"{where}, column {table.columns[i]!r}: {error}") from None

    notes = [f"skipped {n} row{'s' * (n > 1)} with {reason}" for reason, n in skipped.items()]
    random = np.random.default_rng(args.seed)
    if split_column is None:
        by_scaffold = args.split == "scaffold"
        keys = (
            _split_groups(keys) if by_scaffold else [*random.choice(SPLITS, len(keys), p=_SHARES)]
        )
    split = np.array(keys, "U5")
    if (split == "train").sum() < 1 + ("valid" not in split):
        raise ValueError(f"{table.path} has too few train rows: {(split == 'train').sum()}")
    if "valid" not in split:
        train = np.flatnonzero(split == "train")
        moved = random.choice(train, math.ceil(len(train) * _SHARES[1]), replace=False)
        split[moved] = "valid"
        notes.append(f"no row is for validation, so {len(moved)} random train rows serve for it")

    y, task, reason = _pose_task(labels, targets, split == "train", args.task, signs_are_binary)
    for name in SPLITS[:2]:
        _require_labels(y[split == name], targets, name)
    splits: dict[str, list[Graph]] = {name: [] for name in SPLITS}
    for graph, name, label in zip(graphs, split, y.tolist(), strict=True):
        splits[name].append(graph | {"y": label})
    sizes = ", ".join(f"{len(splits[name]):,} {name}" for name in SPLITS)
    notes.append(f"molecules: {sizes}; missing labels: {np.isnan(y).sum():,} of {y.size:,}")
    return Dataset(splits, task, [*notes, f"task: {task.name}, {reason}"])


def _split_name(cell: str, where: str) -> str:
    name = _SPELLINGS.get(cell.casefold(), cell.casefold())
    if name not in SPLITS:
        raise ValueError(f"{where}: {cell!r} is not train, valid or test")
    return name


def _scaffold(mol: Any) -> str:
    """Bemis and Murcko's, without stereochemistry, so that isomers share a split."""
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    return str(MurckoScaffoldSmiles(mol=mol))


def _split_groups(groups: list[str]) -> list[str]:
    """As in MoleculeNet: largest first, each group goes to the first split with room for it."""
    limits = np.cumsum(_SHARES) * len(groups)
    filled = np.zeros(len(SPLITS))
    home: dict[str, str] = {}
    for group, size in Counter(groups).most_common():
        fits = np.cumsum(filled)[:2] + size <= limits[:2]
        index = 0 if fits[0] or not home else 1 if fits[1] else 2
        filled[index] += size
        home[group] = SPLITS[index]
    return [home[group] for group in groups]


def _require_labels(y: Array, targets: list[str], split: str) -> None:
    """Every target needs a label to train on, and one of them a label to validate on."""
    empty = [name for name, column in zip(targets, y.T, strict=True) if np.isnan(column).all()]
    if empty and (split == "train" or empty == targets):
        names = ", ".join(map(repr, empty))
        raise ValueError(f"column {names} of --targets has no label in the {split} rows")


def _pose_task(
    labels: list[list[Any]],
    targets: list[str],
    in_train: Array,
    asked: str | None,
    signs_are_binary: bool,
) -> tuple[Array, Task, str]:
    """The labels as the task takes them, the task, and the reason for choosing it."""
    if asked == "multiclass":
        classes = sorted({name for (name,) in labels} - {None}, key=class_order)
        if len(classes) < 2:
            raise ValueError(f"column {targets[0]!r} needs two classes or more, not {classes}")
        index = {name: i for i, name in enumerate(classes)}
        y = np.array([[index.get(name, math.nan)] for (name,) in labels], float)
        return (
            y,
            Multiclass(targets, y[in_train], classes),
            f"with the classes {', '.join(classes)}",
        )

    y = np.array(labels, float)
    values = [set(column[~np.isnan(column)].tolist()) for column in y.T]
    others = {
        target: found
        for target, found in zip(targets, values, strict=True)
        if not (found <= {0, 1} or (signs_are_binary and found <= {-1, 1}))
    }
    if asked == "regression":
        return y, Regression(targets, y[in_train]), "as --task says"
    if not others:
        y[y == -1] = 0
        return y, Binary(targets, y[in_train]), "since every label is 0 or 1, or -1 or 1"
    target, found = next(iter(others.items()))
    if asked == "binary":
        raise ValueError(
            f"--task binary needs labels that are 0 or 1, -1 or 1, or missing, but column "
            f"{target!r} has {sorted(found)[:_FEW_VALUES]}"
        )
    reason = f"since column {target!r} has other labels than 0 and 1"
    if len(found) <= _FEW_VALUES and all(value.is_integer() for value in found):
        reason += f". If its {len(found)} whole numbers are classes, pass --task multiclass"
    return y, Regression(targets, y[in_train]), reason
