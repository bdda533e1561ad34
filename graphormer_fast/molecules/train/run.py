"""A whole training run: from a table of molecules to a folder with models and their scores."""

import dataclasses
import functools
import gc
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import torch.distributed as dist

from ...atomic import locked
from ...checkpoints import CONFIG_FILE, ELEMENTS, ENSEMBLE_FILE, MODEL_FOLDER, WEIGHTS_FILE
from ...data.collation import collate
from ...model import Graphormer
from ..batching import open_device
from ..io.files import MoleculeFile, example_molecules
from ..predict.predictor import Predictor
from .options import Recipe, TrainOptions, choose_recipe

try:
    from . import released, report
    from .dataset import Dataset, Rules, load_dataset
    from .epochs import HISTORY_FILE, RESUME_FILE, fit, other_run, saved_state
    from .tasks import Scores
    from .trainer import Trainer, build_model, with_units
except ModuleNotFoundError as error:
    raise ImportError(f"{error}: pip install 'graphormer-fast[train]'") from error

_MEMBER = "member_{}"
# What a run writes, and what would make its folder load as another model.
_RESERVED = (
    *(MODEL_FOLDER, CONFIG_FILE, WEIGHTS_FILE, RESUME_FILE, HISTORY_FILE, ENSEMBLE_FILE),
    *(report.SCORES_FILE, report.PREDICTIONS_FILE, report.CURVE_FILE, report.PARITY_FILE),
    *(report.ROC_FILE, f"{_MEMBER.format(1)}/{RESUME_FILE}"),
)


def train(data: Any = None, **keywords: Any) -> Scores:
    """Trains a model on a file of molecules, a pandas DataFrame or a dict of columns.

    The keywords are the flags of `graphormer-fast train`, as in
    `train("data.csv", targets=["y"], output="runs/mine", epochs=30)`. Returns the test scores, by
    target and then by metric. The same call resumes a run that was interrupted.
    """
    options = TrainOptions(**keywords)
    if (data is None) == bool(options.targets):
        raise ValueError("give a file, and name its target columns with --targets")
    output = Path(options.output)
    if output.is_file():
        raise ValueError(f"--output {output} is not a folder")
    with _started(options) as (device, leads):
        if not leads:
            return _run(data, options, device, None)
        with locked(output, f"another run is writing into {output}"):
            _check_free(options)
            with tempfile.TemporaryFile("w+", dir=output) as rows:
                return _run(data, options, device, rows)


def _run(data: Any, options: TrainOptions, device: torch.device, rows: IO[str] | None) -> Scores:
    """`rows` is a file that keeps the input's rows. Only rank 0 has one, and reports."""
    output, folders, rules = Path(options.output), _model_folders(options), Rules()
    state = saved_state(output, torch.device("meta")) or {}
    if not released.is_earlier_run(state):
        options.check_none_is_ignored()
    elif found := released.earlier_options(state, options, data):
        options, rules = found
    else:
        raise other_run(output, "options")

    if data is None:
        data, options = _example(options.limit), dataclasses.replace(options, targets=["logP"])
    table = MoleculeFile(data, options.smiles_column, options.delimiter, options.encoding)
    dataset = load_dataset(table, options, rules, rows)
    if released.is_earlier_run(state):
        if not released.has_same_data(state, dataset):
            raise other_run(output, "data")
        if (output / MODEL_FOLDER).exists() and (output / report.SCORES_FILE).exists():
            print(f"nothing was trained, since {output} is finished; {released.NOTE}")
            return dict(json.loads((output / report.SCORES_FILE).read_bytes()))
    recipe = choose_recipe(options, len(dataset.splits["train"]), dataset.task.name)
    elements = dataset.training_elements()
    if rows:
        print(*dataset.notes, sep="\n", flush=True)

    shown, predictions = "test" if len(dataset.splits["test"]) else "valid", []
    for i, folder in enumerate(folders):
        member = dataclasses.replace(recipe, seed=recipe.seed + i)
        trainer = fit_graphormer(dataset, member, folder, device, elements)
        if rows:
            predictions.append(trainer.predict(dataset.splits[shown]))
    if not rows:
        return {}
    if len(folders) > 1:
        report.write_json(output / ENSEMBLE_FILE, [folder.name for folder in folders])
        print(f"the mean of the {len(folders)} models in {output}:")
    report.write_predictions(output, table, rows, dataset, Predictor(output, device=device))
    mean = np.mean(predictions, 0)
    report.plot_predictions(dataset, shown, mean, output)
    return report.report_scores(dataset, mean, output) if shown == "test" else {}


def fit_graphormer(
    data: Dataset, recipe: Recipe, folder: Path, device: torch.device, elements: frozenset[int]
) -> Trainer:
    """Trains a model into `folder`. On rank 0, the trainer's `result` is then the best epoch's."""
    model = build_model(recipe, data.task).to(device)
    setattr(model, ELEMENTS, sorted(elements.union(getattr(model, ELEMENTS, ()))))
    config = model.config
    trainer = Trainer(model, data, recipe, functools.partial(collate, config=config))
    trainer.check_graphs()
    if trainer.rank == 0:
        length = f"{'up to ' * bool(recipe.patience)}{recipe.epochs} epochs"
        length = f"{recipe.cpu_minutes:g} CPU minutes" if recipe.cpu_minutes else length
        print(
            f"model: {config.num_hidden_layers} layers of width {config.embedding_dim}, seed "
            f"{recipe.seed}; {length} on {device}, with {recipe.optimizer} at lr {recipe.lr:g} and "
            f"batch size {recipe.batch_size}",
            flush=True,
        )
    fit(trainer, folder, lambda path: with_units(trainer.result, data.task).save_pretrained(path))
    if trainer.rank == 0:
        best = Graphormer.from_pretrained(folder / MODEL_FOLDER)
        trainer.result.load_state_dict(best.state_dict())
    return trainer


@contextmanager
def _started(options: TrainOptions) -> Iterator[tuple[torch.device, bool]]:
    """Sets the threads, joins torchrun's group, and yields the device and "is rank 0"."""
    own_gpu = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    device = open_device(options.device or (own_gpu if torch.cuda.is_available() else "cpu"))
    with ExitStack() as undo:
        if options.threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(options.threads)
        if "RANK" in os.environ and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            undo.callback(dist.destroy_process_group)
            # DDP must be freed first. As the group's last owner, it would wait for gloo's threads
            # while it holds the GIL, which they may need.
            undo.callback(gc.collect)
        yield device, not dist.is_initialized() or dist.get_rank() == 0


def _model_folders(options: TrainOptions) -> list[Path]:
    members = [Path(options.output, _MEMBER.format(i + 1)) for i in range(options.ensemble)]
    return members if len(members) > 1 else [Path(options.output)]


def _check_free(options: TrainOptions) -> None:
    """A folder may hold a run's files only if the run can be resumed, which compares the two."""
    output, folders = Path(options.output), _model_folders(options)
    for folder in (output, *folders):
        state = (folders[0] if folder == output else folder) / RESUME_FILE
        taken = [name for name in _RESERVED if (folder / name).exists()]
        if taken and not state.exists():
            raise ValueError(
                f"{folder / taken[0]} exists, and there is no {state} to resume from. Choose "
                "another --output, or delete that folder"
            )


def _example(limit: int | None) -> dict[str, list[Any]]:
    """The molecules that ship with RDKit, and their computed logP."""
    from rdkit.Chem import Crippen

    columns: dict[str, list[Any]] = {"smiles": [], "logP": []}
    for row in list(example_molecules())[:limit]:
        columns["smiles"].append(row.molecule)
        try:
            columns["logP"].append(Crippen.MolLogP(row.mol()))
        except ValueError:
            columns["logP"].append(None)
    return columns
