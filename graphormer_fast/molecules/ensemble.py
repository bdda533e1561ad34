"""One model or several, from rows of a file to their predictions."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..batch import GraphBatch
from ..config import GraphormerConfig
from ..data.collation import collate
from ..data.graphs import Array
from .chem import Graph, to_graph
from .io.row import Row

# Models whose outputs are averaged must agree on these, where they state them.
_MEANING = ("num_classes", "problem_type", "target_names", "class_names")


@dataclass
class Chunk:
    rows: list[Row]
    errors: list[str]
    """Empty for a row that has a prediction."""
    warnings: list[str]
    """Each with its line number."""
    batches: list[GraphBatch]
    """The good rows for each model, until they are predicted."""
    fraction_read: float = 0
    predictions: Array = field(init=False)
    """[models, rows, outputs]."""
    states: Array = field(init=False)
    """[rows, the models' widths together]. Both have NaN for the failed rows."""


def check_alike(sources: list[str], configs: list[GraphormerConfig]) -> None:
    for name in _MEANING:
        values = [getattr(config, name) for config in configs]
        if name == "problem_type":  # a model without one gives its raw outputs too
            values = [value or "regression" for value in values]
        stated = {value: source for value, source in zip(values, sources, strict=True) if value}
        if len(stated) > 1:
            found = " and ".join(f"{value!r} in {source}" for value, source in stated.items())
            raise ValueError(f"the models cannot be averaged: {name} is {found}")


def featurise(rows: list[Row], configs: list[GraphormerConfig]) -> Chunk:
    chunk = Chunk(rows, [""] * len(rows), [], [])
    orders = {config.canonical for config in configs}
    graphs: dict[int, dict[bool, Graph]] = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for i, row in enumerate(rows):
            try:
                mol = row.mol()
                graphs[i] = {order: to_graph(mol, order, row.molecule) for order in orders}
            except ValueError as error:
                chunk.errors[i] = str(error)
            chunk.warnings += dict.fromkeys(f"line {row.line}: {w.message}" for w in caught)
            caught.clear()

    def batches(chosen: list[int]) -> list[GraphBatch]:
        return [collate([graphs[i][c.canonical] for i in chosen], c) for c in configs if chosen]

    try:
        chunk.batches = batches(list(graphs))
    except ValueError:  # some molecule does not fit a model
        for i in graphs:
            try:
                batches([i])
            except ValueError as error:
                chunk.errors[i] = str(error).removeprefix("graph 0: ")
        chunk.batches = batches([i for i in graphs if not chunk.errors[i]])
    return chunk


@torch.inference_mode()
def predict(chunk: Chunk, models: list[Any], device: torch.device) -> Chunk:
    good, config = np.array([not error for error in chunk.errors]), models[0].config
    outputs = np.full((len(models), len(good), config.num_classes), np.nan)
    states = [np.full((len(good), m.config.embedding_dim), np.nan, np.float32) for m in models]
    for i, batch in enumerate(chunk.batches):
        vnodes = models[i].readout(batch.to(device))
        outputs[i, good], states[i][good] = models[i].head(vnodes).cpu(), vnodes.cpu()
    failed = ~np.isfinite(outputs).all((0, 2))  # before a sigmoid hides an infinity
    for row in np.flatnonzero(failed & good):
        chunk.errors[row] = "the model's output is NaN or infinite"
    out = torch.from_numpy(outputs)
    if config.problem_type == "multi_label_classification":
        out = out.sigmoid()
    elif config.problem_type == "single_label_classification":
        out = out.softmax(2)
    chunk.predictions, chunk.states, chunk.batches = out.numpy(), np.hstack(states), []
    chunk.predictions[:, failed] = chunk.states[failed] = np.nan
    return chunk
