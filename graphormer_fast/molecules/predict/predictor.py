"""From molecules to the predictions of one model or the mean of several."""

import copy
import functools
import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...batch import GraphBatch
from ...checkpoints import ELEMENTS, ENSEMBLE_FILE
from ...data.collation import collate
from ...data.graphs import Array
from ...featurization import check_ogb
from ...frozen.freezing import freeze
from ...frozen.packing import PRECISIONS
from ...model import Graphormer
from ..batching import autocast, cut_batches, open_device
from ..chem import Graph, from_mol, plain_graphs, rdkit_chem
from ..io.row import Row
from ..io.typed import to_text
from .outputs import OutputColumns, check_alike, decode, with_scale

_MOLECULES_AT_ONCE = 1024

Source = Graphormer | str | os.PathLike[str]


class Prepared(NamedTuple):
    """Molecules that are ready for the models. `errors` and `warnings` have one text for each."""

    errors: list[str]
    warnings: list[str]
    batches: list[tuple[list[int], list[GraphBatch]]]
    """The positions of some molecules, and their batch for each model."""


class Predictions(NamedTuple):
    """A molecule with an error has NaN in both arrays."""

    errors: list[str]
    warnings: list[str]
    values: Array
    """[models, molecules, num_classes]."""
    states: Array
    """[molecules, the sum of the models' widths]: the VNodes' last states, if they were wanted."""


class Predictor:
    """Predicts for SMILES or RDKit molecules. It pickles, so it can be sent to other processes.

    `model` is a `Graphormer`, the output folder of `train`, any other checkpoint, or a list of
    these, whose predictions are averaged. `precision` is "fp32", "bf16" or, on a CPU, "int8".
    `device` defaults to the CPU. `dialect` is passed to `Graphormer.from_pretrained`.
    """

    def __init__(
        self,
        model: Source | Sequence[Source],
        precision: str = "fp32",
        device: str | torch.device | None = None,
        *,
        batch_size: int = 64,
        dialect: str | None = None,
    ) -> None:
        try:
            self.device = torch.device(device or "cpu")
        except RuntimeError as error:
            raise ValueError(f"--device {device}: {error}") from None
        choices = PRECISIONS if self.device.type == "cpu" else ("fp32", "bf16")
        if precision not in choices:
            raise ValueError(f"--precision on {self.device} is one of {choices}, not {precision!r}")
        if not (members := list(_load(model, dialect))):
            raise ValueError("the list of models is empty")
        names, models = zip(*members, strict=True)
        self.precision, self.batch_size = precision, batch_size
        self.configs = [one.config for one in models]
        check_alike(names, self.configs)
        # `decode` applies the targets' scale instead, in fp64.
        self._models = [with_scale(one, None, None).cpu().eval() for one in models]
        known = [frozenset(getattr(one, ELEMENTS)) for one in models if hasattr(one, ELEMENTS)]
        self._elements = frozenset.intersection(*known) if known else None
        self._notes = ["warning", "error"] if known else ["error"]
        self.columns = OutputColumns(self.configs, self._notes)

    def __call__(self, molecules: Iterable[Any]) -> dict[str, Array]:
        """The columns that `graphormer-fast predict` adds, each with one entry per molecule.

        A molecule that fails has NaN for its numbers, and the reason under "error".
        """
        if isinstance(molecules, str | bytes | dict) or hasattr(molecules, "columns"):
            raise TypeError(f"expected a list of molecules, not a {type(molecules).__name__}")
        mol_type = rdkit_chem().Mol
        items = (
            item if isinstance(item, mol_type) else Row(0, [], to_text(item).strip())
            for item in molecules
        )
        groups = iter(lambda: list(itertools.islice(items, _MOLECULES_AT_ONCE)), [])
        parts = []
        for found in map(self.predict, itertools.chain([[]], groups)):
            parts.append(self.values(found))
            for text in set(found.warnings) - {""} if "warning" not in self._notes else ():
                warnings.warn(text, stacklevel=2)
        columns = map(np.concatenate, zip(*parts, strict=True))
        return dict(zip(self.columns.digits, columns, strict=True))

    def values(self, found: Predictions) -> list[Array]:
        """One array for each of `columns`."""
        notes = [found.warnings, found.errors][-len(self._notes) :]
        return self.columns.values(found.values, *notes)

    def predict(self, molecules: Sequence[Any], with_states: bool = False) -> Predictions:
        """`molecules` are a reader's `Row`s, or RDKit molecules."""
        return self.run(self.prepare(molecules), with_states)

    def prepare(self, molecules: Sequence[Any]) -> Prepared:
        """The first half of `predict`, which needs only the CPU."""
        prepared = Prepared([""] * len(molecules), [""] * len(molecules), [])
        orders = {config.canonical for config in self.configs}
        graphs: dict[int, dict[bool, Graph]] = {}
        texts = [x.molecule if isinstance(x, Row) and not x.problem else "" for x in molecules]
        plain = {order: list(plain_graphs(texts, order)) for order in orders}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for i, molecule in enumerate(molecules):
                try:
                    graphs[i] = {x: plain[x][i] or _graph(molecule, x) for x in orders}
                except ValueError as error:
                    prepared.errors[i] = str(error)
                else:
                    unseen = _unseen_elements(graphs[i][max(orders)], self._elements)
                    notes = filter(None, [unseen, *(str(warning.message) for warning in caught)])
                    prepared.warnings[i] = "; ".join(dict.fromkeys(notes))
                caught.clear()

        def add_batch(chosen: list[int]) -> None:
            try:
                made = [collate([graphs[i][c.canonical] for i in chosen], c) for c in self.configs]
                prepared.batches.append((chosen, made))
            except ValueError as error:  # some molecule does not fit a model's tables
                if len(chosen) == 1:
                    prepared.errors[chosen[0]] = str(error).removeprefix("graph 0: ")
                else:
                    for i in chosen:
                        add_batch([i])

        valid, sizes = list(graphs), [graph[max(orders)]["num_nodes"] for graph in graphs.values()]
        for part in cut_batches(sizes, self.batch_size):
            add_batch(valid[part])
        return prepared

    @torch.inference_mode()
    def run(self, prepared: Prepared, with_states: bool = False) -> Predictions:
        """The second half of `predict`. A GPU is waited for once a model, not once a batch."""
        count, done = len(prepared.errors), [i for chosen, _ in prepared.batches for i in chosen]
        values = np.full((len(self.configs), count, self.configs[0].num_classes), np.nan)
        widths = [config.embedding_dim * with_states for config in self.configs]
        states = [np.full((count, width), np.nan, np.float32) for width in widths]
        for index, model in enumerate(self.runnable_models if done else []):
            with autocast(self.device, "fp32" if self.device.type == "cpu" else self.precision):
                batches = (self._on_device(made[index]) for _, made in prepared.batches)
                vnodes = torch.cat([model.readout(batch) for batch in batches]).float()
            # An infinity becomes NaN here, since a sigmoid would hide it.
            outputs = model.head(vnodes).cpu().nan_to_num(torch.nan, torch.nan, torch.nan)
            values[index, done] = decode(outputs, self.configs[index])
            states[index][done] = vnodes[:, : widths[index]].cpu().numpy()
        failed: Any = np.isnan(values).any((0, 2))
        errors = [
            error or "the model's output is NaN or infinite" * is_nan
            for error, is_nan in zip(prepared.errors, failed.tolist(), strict=True)
        ]
        found = Predictions(errors, prepared.warnings, values, np.hstack(states))
        found.values[:, failed] = found.states[failed] = np.nan
        return found

    def _on_device(self, batch: GraphBatch) -> GraphBatch:
        if self.device.type == "cuda":
            return batch.pin_memory().to(self.device, non_blocking=True)
        return batch if self.device.type == "cpu" else batch.to(self.device)

    @functools.cached_property
    def runnable_models(self) -> list[Any]:
        """Frozen for a CPU, or moved to the device. Each process makes its own on first use."""
        if self.device.type == "cpu":
            return [freeze(model, self.precision) for model in self._models]
        return [copy.deepcopy(model).float().to(open_device(self.device)) for model in self._models]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of all that the predictions depend on, apart from the molecules."""
        version = rdkit_chem().rdBase.rdkitVersion  # canonical orders change with it
        settings = self.configs, self.precision, sorted(self._elements or ()), version
        return weights_digest(self._models, repr(settings))

    def __getstate__(self) -> dict[str, Any]:
        cached = ("runnable_models", "fingerprint")
        return {name: value for name, value in vars(self).items() if name not in cached}


def _load(source: Any, dialect: str | None) -> Iterator[tuple[str, Graphormer]]:
    """Each model that `source` stands for, with a name for error messages."""
    if isinstance(source, list | tuple):
        for one in source:
            yield from _load(one, dialect)
    elif isinstance(source, Graphormer):
        check_ogb(source.config)
        yield "a given model", source
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(f"expected a Graphormer or a path, not {type(source).__name__}")
    elif (listing := Path(source, ENSEMBLE_FILE).expanduser()).is_file():
        yield from _load([listing.parent / x for x in json.loads(listing.read_bytes())], dialect)
    else:
        model = Graphormer.from_pretrained(source, dialect=dialect)
        check_ogb(model.config, source)
        yield str(source), model


def weights_digest(models: Iterable[torch.nn.Module], more: str = "") -> str:
    digest = hashlib.sha256(more.encode())
    for model in models:
        for tensor in model.state_dict().values():
            digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def atomic_numbers(graph: Graph) -> set[int]:
    """OGB's first feature is the atomic number less one. A dummy atom counts as 119."""
    return {feature + 1 for feature in set(graph["node_feat"][:, 0].tolist())}


def _unseen_elements(graph: Graph, seen: frozenset[int] | None) -> str:
    """A warning if the molecule has elements that are not among `seen`, and otherwise ""."""
    if seen is None or not (unseen := atomic_numbers(graph) - seen):
        return ""
    table = rdkit_chem().GetPeriodicTable()
    symbols = (table.GetElementSymbol(number % 119) for number in sorted(unseen))
    return f"training saw no {', '.join(symbols)}"


def _graph(molecule: Any, canonical: bool) -> Graph:
    if isinstance(molecule, Row):
        return molecule.graph(canonical)
    # As in a parsed SMILES, hydrogens are not nodes. This also sanitizes a copy.
    return from_mol(rdkit_chem().RemoveHs(molecule), canonical)
