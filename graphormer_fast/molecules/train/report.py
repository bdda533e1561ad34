"""What a finished run shows of its models: scores, predictions and plots."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from ...atomic import replacing
from ...data.graphs import Array
from ..io.files import MoleculeFile
from ..io.row import Row
from ..io.writers import Block, renamed, write_table
from ..predict.predictor import Predictor
from .dataset import Dataset
from .tasks import Multiclass, Regression, Scores

SCORES_FILE, PREDICTIONS_FILE = "scores.json", "predictions.csv"
CURVE_FILE, PARITY_FILE, ROC_FILE = "curve.png", "parity.png", "roc.png"
_MOST_PLOTTED = 12
_ROWS_AT_ONCE = 4096


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=1))


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft)


def plot_history(history: list[dict[str, float]], metric: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    panels = {"loss": "training loss", "valid": f"validation {metric}"}
    for axes, (key, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.plot(range(1, len(history) + 1), [entry[key] for entry in history], marker=".")
        axes.set(xlabel="epoch", ylabel=label)
    _save(figure, path)


def plot_predictions(data: Dataset, split: str, predictions: Array, folder: Path) -> None:
    """A parity plot or a ROC curve for each target or class. `predictions` are the split's."""
    task = data.task
    names, labels = task.targets, data.labels[data.splits[split]]
    if isinstance(task, Multiclass):  # each class against the rest
        names = task.classes
        labels = np.where(np.isnan(labels), np.nan, labels == np.arange(len(names)))
    names = names[:_MOST_PLOTTED]
    columns = min(len(names), 4)
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(3.6 * columns, 3.6 * rows), layout="constrained")
    for i, name in enumerate(names):
        known = ~np.isnan(labels[:, i])
        y, predicted = labels[known, i], predictions[known, i]
        axes = figure.add_subplot(rows, columns, i + 1)
        axes.set_title(f"{name} ({split})", parse_math=False, fontsize=9)
        if isinstance(task, Regression):
            axes.plot(y, predicted, ".", alpha=0.6)
            axes.set(xlabel="label", ylabel="prediction")
        else:
            if len(set(y)) == 2:
                axes.plot(*roc_curve(y, predicted)[:2])
            axes.set(xlabel="false positive rate", ylabel="true positive rate")
        ends = (y.min(), y.max()) if isinstance(task, Regression) and len(y) else (0, 1)
        axes.plot(ends, ends, color="grey", linewidth=0.8)
    _save(figure, folder / (PARITY_FILE if isinstance(task, Regression) else ROC_FILE))


def report_scores(data: Dataset, predictions: Array, folder: Path) -> Scores:
    """Prints and writes the test scores of `predictions` [test rows, outputs], and a baseline's."""
    rows = data.splits["test"]
    scores = data.task.scores(predictions, data.labels[rows])
    baselines = data.task.scores(np.tile(data.task.baseline(), (len(rows), 1)), data.labels[rows])
    print("the baseline predicts the mean of the training labels")
    for target, found in scores.items():
        trivial = {name: x for name, x in baselines[target].items() if name != "labels"}
        texts = [f"{name} {found[name]:.4g} (baseline {x:.4g})" for name, x in trivial.items()]
        print(f"test, {target}: " + ", ".join([f"labels {found['labels']}", *texts]))
        found |= {f"baseline {name}": x for name, x in trivial.items()}
    if len(data.repeats):
        new = ~np.isin(rows, data.repeats)
        print(f"{len(data.repeats):,} test rows repeat a train or valid molecule. Without them:")
        for target, found in data.task.scores(predictions[new], data.labels[rows[new]]).items():
            print(f"test, {target}: " + ", ".join(f"{name} {x:.6g}" for name, x in found.items()))
            scores[target] |= {f"{name} without repeats": x for name, x in found.items()}
    write_json(folder / SCORES_FILE, scores)
    return scores


def write_predictions(
    folder: Path, table: MoleculeFile, rows: IO[str], data: Dataset, predictor: Predictor
) -> None:
    """Writes each row that `load_dataset` copied to `rows`, with its split and its predictions."""
    split_names = np.empty(len(data.graphs), object)
    for name, indices in data.splits.items():
        split_names[indices] = name

    def blocks() -> Iterator[Block]:
        next_split = iter(split_names)
        while copies := list(map(json.loads, itertools.islice(rows, _ROWS_AT_ONCE))):
            some = [Row(**fields) for fields, _ in copies]
            splits = np.array([next(next_split) if is_used else "" for _, is_used in copies])
            yield [row.cells for row in some], [splits, *predictor.values(predictor.predict(some))]

    rows.seek(0)
    digits = predictor.columns.digits
    added = dict(zip(renamed(list(digits), ["split"], "predicted"), digits.values(), strict=True))
    with replacing(folder / PREDICTIONS_FILE) as draft:
        write_table(draft, table.columns, {"split": None} | added, blocks())
