"""From the cells of the target columns to labels, and the task that they pose."""

import math
from array import array
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ...data.graphs import Array
from .labels import class_order, positive_word, read_classes, read_number, refuse_truth, two_words
from .tasks import Binary, Multiclass, Regression, Task

# Up to this many whole numbers may well be classes.
_FEW_VALUES = 10

ClassReader = Callable[[Collection[str], str], Mapping[str, str | None]]


@dataclass
class TargetColumn:
    """A column's cells, each distinct one stored once."""

    name: str
    cells: dict[str, int] = field(default_factory=dict)
    """Numbered in the order in which they first appear."""
    rows: "array[int]" = field(default_factory=lambda: array("i"))
    """The number of each row's cell."""
    decimal: str = "."

    def append(self, cell: str) -> None:
        self.rows.append(self.cells.setdefault(cell.strip(), len(self.cells)))

    def labels(self, read: Callable[[str], float], where: Callable[[int], str]) -> Array:
        """[rows]. `where` says where a row is, for the error if `read` refuses its cell."""
        values = np.empty(len(self.cells))
        for cell, number in self.cells.items():
            try:
                values[number] = read(cell)
            except ValueError as error:
                row = self.rows.index(number)
                raise ValueError(f"{where(row)}, column {self.name!r}: {error}") from None
        return values[np.array(self.rows)]


def pose_task(
    columns: list[TargetColumn],
    in_train: Array,
    asked: str | None,
    where: Callable[[int], str],
    classes_of: ClassReader = read_classes,
    signs: bool = True,
    strict: bool = True,
) -> tuple[Array, Task, str]:
    """The labels [rows, targets], the task, and the reason for choosing it.

    With `signs`, the labels -1 and 1 make a binary target. If `strict`, words such as "no" are
    refused among amounts.
    """
    if asked == "multiclass":
        classes = classes_of(columns[0].cells, columns[0].decimal)
        return _multiclass(columns[0], classes, in_train, where)

    labels, meanings = [], ""
    for column in columns:
        if (words := two_words(column.cells)) is None:
            labels.append(column.labels(partial(read_number, decimal=column.decimal), where))
            if strict and not np.isin(np.nan_to_num(labels[-1]), (-1, 0, 1)).all():
                column.labels(refuse_truth, where)
            continue
        names = sorted(filter(None, set(words.values())))
        if positive := positive_word(names):
            values = {x: math.nan if w is None else float(w == positive) for x, w in words.items()}
            labels.append(column.labels(values.__getitem__, where))
            meanings += f"; in column {column.name!r}, {positive!r} is 1"
        elif len(columns) == 1 and asked != "regression":
            # Each word then names its own probability, so neither has to be guessed to be 1.
            return _multiclass(column, words, in_train, where)
        else:
            raise ValueError(f"column {column.name!r}: write 1 and 0 in place of {names}")

    y, targets = np.stack(labels, 1), [column.name for column in columns]
    if asked == "regression":
        return y, Regression(targets, y[in_train]), f"as --task says{meanings}"
    for target, column_labels in zip(targets, labels, strict=True):
        found = np.unique(column_labels[~np.isnan(column_labels)])
        if np.isin(found, (0, 1)).all() or (signs and np.isin(found, (-1, 1)).all()):
            continue
        if asked == "binary":
            raise ValueError(
                f"--task binary needs labels that are 0 or 1, -1 or 1, two words, or missing, but "
                f"column {target!r} has {found[:_FEW_VALUES].tolist()}"
            )
        reason = f"since column {target!r} has other labels than 0 and 1{meanings}"
        if len(found) <= _FEW_VALUES and (found == found.round()).all():
            reason += f". If its {len(found)} whole numbers are classes, pass --task multiclass"
        return y, Regression(targets, y[in_train]), reason
    y[y == -1] = 0
    return y, Binary(targets, y[in_train]), f"since every target has two values{meanings}"


def _multiclass(
    column: TargetColumn,
    class_of: Mapping[str, str | None],
    in_train: Array,
    where: Callable[[int], str],
) -> tuple[Array, Task, str]:
    classes = sorted(filter(None, set(class_of.values())), key=class_order)
    if len(classes) < 2:
        raise ValueError(f"column {column.name!r} needs two classes or more, not {classes}")
    index: dict[str | None, float] = {name: i for i, name in enumerate(classes)}
    y = column.labels(lambda cell: index.get(class_of[cell], math.nan), where)[:, None]
    reason = f"with the classes {', '.join(classes)}"
    if gaps := [cell for cell, name in class_of.items() if cell and name is None]:
        reason += f"; missing labels are written as {gaps}"
    return y, Multiclass([column.name], y[in_train], classes), reason
