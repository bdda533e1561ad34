"""From a table's rows to labelled graphs in three splits."""

import hashlib
import itertools
import json
import sys
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from ...data.graphs import Array
from ..chem import Graph, to_graph
from ..io.files import MoleculeFile
from ..predict.predictor import atomic_numbers
from .labels import decimal_mark, is_missing
from .options import TrainOptions
from .splits import SPLITS, TRAIN, assign_splits, molecule_key, read_split, scaffold_key
from .targets import TargetColumn, pose_task
from .tasks import Task


class GraphStore:
    """A list of molecules' graphs, with one byte per feature and two per edge end.

    That is about 0.6 KB for a molecule of 25 atoms, where a dict of int64 arrays takes 5 KB.
    """

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        self._first: Graph = {}
        self.digest = ""

    def append(self, graph: Graph) -> None:
        """All graphs must have the first one's numbers of columns, and its other fields."""
        self._first = self._first or graph
        wide = np.uint16(np.append(graph["edge_index"].shape[1], graph["edge_index"]))
        narrow = np.uint8(np.append(graph["edge_feat"], graph["node_feat"]))
        self._packed.append(wide.tobytes() + narrow.tobytes())
        self.digest = hashlib.sha256(self.digest.encode() + self._packed[-1]).hexdigest()

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int) -> Graph:
        packed = self._packed[index]
        node_columns, edge_columns = (self._first[x].shape[1] for x in ("node_feat", "edge_feat"))
        edges = int.from_bytes(packed[:2], sys.byteorder)
        ends = np.frombuffer(packed, np.uint16, 2 * edges, offset=2).astype(np.int64)
        features = np.frombuffer(packed, np.uint8, offset=2 + 4 * edges).astype(np.int64)
        nodes = features[edges * edge_columns :].reshape(-1, node_columns)
        return self._first | {
            "num_nodes": len(nodes),
            "node_feat": nodes,
            "edge_feat": features[: edges * edge_columns].reshape(edges, edge_columns),
            "edge_index": ends.reshape(2, edges),
        }


@dataclass
class Dataset:
    graphs: Any
    """A `GraphStore`, or any list of graphs."""
    labels: Array
    """[graphs, targets]."""
    splits: dict[str, Array]
    """For each name in SPLITS, the indices of its graphs."""
    task: Task
    digest: str = ""
    """Changes with the graphs' content."""
    notes: list[str] = field(default_factory=list)
    """What was decided for the user, and why."""
    where: Callable[[int], str] = "molecule {}".format
    """Says which row of the file a graph is from."""
    repeats: Any = ()
    """The test rows whose molecule the file's own split also has in train or valid."""

    def training_elements(self) -> frozenset[int]:
        found: set[int] = set()
        for index in self.splits["train"]:
            found |= atomic_numbers(self.graphs[index])
        return frozenset(found)

    def fingerprint(self) -> str:
        """A digest of the graphs, their labels and what those mean, and the splits."""
        sizes = [len(rows) for rows in self.splits.values()]
        meaning = self.task.name, self.task.targets, self.task.config_fields().get("class_names")
        digest = hashlib.sha256(repr((self.digest, meaning, sizes)).encode())
        for values in (self.labels, *self.splits.values()):
            digest.update(values.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Rules:
    """The steps of `load_dataset` that other code may replace."""

    featurize: Callable[[Any, bool, str], Graph] = to_graph
    scaffold_key: Callable[[Any], int] = scaffold_key
    assign_splits: Callable[..., tuple[Array, list[str]]] = assign_splits
    pose_task: Callable[..., tuple[Array, Task, str]] = pose_task


def load_dataset(
    table: MoleculeFile,
    options: TrainOptions,
    rules: Rules = Rules(),
    copy: IO[str] | None = None,
) -> Dataset:
    """Lists the skipped rows. `copy` gets a JSON line per row: it, and whether it is used."""
    indices = [table.column(name) for name in options.targets]
    columns = [TargetColumn(table.columns[i]) for i in indices]
    if len(set(indices)) < len(indices):
        raise ValueError(f"--targets names a column twice: {options.targets}")
    if options.task == "multiclass" and len(columns) != 1:
        raise ValueError("--task multiclass takes one column in --targets")
    split_column = table.column(options.split_column) if options.split_column else None

    graphs, skipped = GraphStore(), Counter[str]()
    lines, molecules, scaffolds, given = array("q"), array("Q"), array("Q"), array("b")

    def where(index: int) -> str:
        return f"{table.path.name}, line {lines[index]}"

    for row in itertools.islice(table, options.limit):
        graph = None
        if split_column is not None and not row.problem and is_missing(row.cells[split_column]):
            skipped["an empty split cell"] += 1
        else:
            try:
                graph = rules.featurize(mol := row.mol(), options.canonical, row.molecule)
            except ValueError as error:
                print(f"skipping {table.path.name}, line {row.line}: {error}", file=sys.stderr)
                skipped["no valid molecule"] += 1
        if copy:
            print(json.dumps([vars(row), graph is not None]), file=copy)
        if graph is None:
            continue
        graphs.append(graph)
        lines.append(row.line)
        molecules.append(molecule_key(mol))
        if options.split == "scaffold":
            scaffolds.append(rules.scaffold_key(mol))
        for index, column in zip(indices, columns, strict=True):
            column.append(row.cells[index])
        if split_column is not None:
            try:
                given.append(read_split(row.cells[split_column]))
            except ValueError as error:
                raise ValueError(f"{where(-1)}: {error}") from None

    notes = [f"skipped {n:,} row{'s' * (n > 1)} with {reason}" for reason, n in skipped.items()]
    keys = (np.array(values) if values else None for values in (scaffolds, given))
    split, remarks = rules.assign_splits(np.array(molecules), *keys, options.split_seed)
    splits = {name: np.flatnonzero(split == i) for i, name in enumerate(SPLITS)}
    sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items())
    if not (len(splits["train"]) and len(splits["valid"])):
        raise ValueError(f"{table.path} has too few different molecules to train on: {sizes}")

    for column in columns:
        column.decimal = options.decimal or decimal_mark(column.cells, table.delimiter)
    y, task, reason = rules.pose_task(columns, split == TRAIN, options.task, where)
    for name in SPLITS[:2]:
        _require_labels(y[splits[name]], task.targets, name)
    notes += remarks
    notes.append(f"molecules: {sizes}; missing labels: {np.isnan(y).sum():,} of {y.size:,}")
    notes.append(f"task: {task.name}, {reason}")
    molecule, test = np.array(molecules), splits["test"]
    repeats = test[np.isin(molecule[test], np.delete(molecule, test))]
    return Dataset(graphs, y, splits, task, graphs.digest, notes, where, repeats)


def _require_labels(y: Array, targets: list[str], split: str) -> None:
    """Every target needs a label to train on, and one of them a label to validate on."""
    empty = [name for name, column in zip(targets, y.T, strict=True) if np.isnan(column).all()]
    if empty and (split == "train" or empty == targets):
        names = ", ".join(map(repr, empty))
        raise ValueError(f"column {names} of --targets has no label in the {split} rows")
