"""The epochs of one model's training: choosing the best, stopping, and resuming."""

import io
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ...atomic import replacing
from ...checkpoints import MODEL_FOLDER
from ...progress import Progress
from ..predict.predictor import weights_digest
from . import released
from .options import Recipe
from .report import CURVE_FILE, plot_history, write_json
from .trainer import Trainer, require_finite

RESUME_FILE, HISTORY_FILE = "resume.pt", "history.json"
_LOWER_IS_BETTER = ("MAE", "loss")

Epoch = dict[str, float]
"""An entry of history.json. Only an epoch that was the best so far has a "test" score."""


def saved_state(folder: Path, device: torch.device) -> dict[str, Any] | None:
    path = folder / RESUME_FILE
    if not path.exists():
        return None
    try:
        return dict(torch.load(path, map_location=device, weights_only=True))
    except Exception as error:
        raise ValueError(f"{path} is damaged; choose another --output ({error})") from error


def _resume(trainer: Trainer, folder: Path) -> tuple[list[Epoch], dict[str, Any]]:
    """The finished epochs, and the entries by which resume.pt identifies the run."""
    options = vars(trainer.recipe) | dict.fromkeys(("output", "init", "device", "threads"))
    model: Any = trainer.model
    # Without the new head, whose random weights may differ between versions of torch.
    weights = weights_digest([model.encoder], model.config.dialect) if trainer.recipe.init else ""
    run = {
        "options": json.dumps(options, sort_keys=True, default=str),
        "data": trainer.data.fingerprint(),
        "--init weights": weights,
    }
    if (state := saved_state(folder, trainer.device)) is None:
        return [], {"run": run}
    if released.is_earlier_run(state):
        differences = [] if released.has_same_data(state, trainer.data) else ["data"]
    else:
        differences = [name for name, value in run.items() if state["run"][name] != value]
    if differences:
        raise other_run(folder, " and ".join(differences))
    trainer.load_state_dict(state)
    return state["history"], {key: state[key] for key in ("run", "recipe", "data") if key in state}


def other_run(folder: Path, difference: str) -> ValueError:
    return ValueError(
        f"{folder / RESUME_FILE} is from a run with other {difference}; choose another --output"
    )


def _train_epoch(trainer: Trainer, history: list[Epoch], progress: Progress) -> Epoch:
    """Ends early where --cpu-minutes does. That clock counts collation, but not scoring."""
    recipe, epoch, rows = trainer.recipe, len(history), trainer.data.splits["train"]
    seeds = np.random.default_rng([recipe.seed, epoch, trainer.rank])
    torch.manual_seed(int(seeds.integers(2**62)))
    order = np.random.default_rng([recipe.seed, epoch]).permutation(len(rows))
    steps = trainer.steps(rows[order], shared=True)
    total, count = torch.zeros((), device=trainer.device), 0
    before, started = _cpu_seconds(history), time.process_time()
    for step in steps:
        done = (epoch + (count + 0.5) / len(steps)) / recipe.epochs
        if recipe.cpu_minutes:
            done = (before + time.process_time() - started) / (60 * recipe.cpu_minutes)
            if done >= 1 and count:
                break
        total += trainer.update(step, min(done, 1))
        count += 1
        progress.show(done, f"epoch {epoch + 1}")
        if total.is_cpu:  # a GPU is only waited for at the epoch's end
            require_finite(total, "gradient is")
    require_finite(total, "gradient is")
    return {"loss": total.item() / count, "cpu_seconds": time.process_time() - started}


def _cpu_seconds(history: list[Epoch]) -> float:
    return sum(entry.get("cpu_seconds", 0) for entry in history)


def _best(history: list[Epoch]) -> int:
    """The index of the epoch whose model is kept."""
    return max((i for i, entry in enumerate(history) if "test" in entry), default=0)


def _is_over(history: list[Epoch], recipe: Recipe) -> bool:
    if recipe.cpu_minutes:
        return _cpu_seconds(history) >= 60 * recipe.cpu_minutes
    has_stalled = recipe.patience is not None and len(history) - _best(history) > recipe.patience
    return has_stalled or len(history) >= recipe.epochs


def fit(trainer: Trainer, folder: Path, save: Callable[[Path], object]) -> None:
    """Trains, or resumes, in `folder`. `save` writes the best epoch's model to the given path.

    Also writes resume.pt, history.json and curve.png. Only rank 0 scores and writes.
    """
    recipe, leads, model_path = trainer.recipe, trainer.rank == 0, folder / MODEL_FOLDER
    if recipe.cpu_minutes and trainer.ranks > 1:
        raise ValueError("--cpu-minutes needs a single process; use --epochs")
    history, identity = _resume(trainer, folder)
    metric = trainer.data.task.metric
    if leads and math.isnan(trainer.score("valid", metric)):
        print(f"the valid rows have one class only, so the loss stands in for {metric}")
        metric = "loss"
    sign = -1 if metric in _LOWER_IS_BETTER else 1
    folder.mkdir(parents=True, exist_ok=True)

    def record() -> None:
        """resume.pt comes first, since the other files can be made from it after a kill."""
        # Given a path, torch.save would report a full disk as a RuntimeError of its own.
        torch.save(trainer.state_dict() | identity | {"history": history}, content := io.BytesIO())
        with replacing(folder / RESUME_FILE) as draft:
            draft.write_bytes(content.getbuffer())
        if "test" in history[-1]:
            save(model_path)
        write_json(folder / HISTORY_FILE, history)

    if leads and history:
        if not model_path.exists() and "test" not in history[-1]:
            print(f"{model_path} is gone, so the choice starts at the last epoch")
            history[-1]["test"] = trainer.score("test", metric)
        if not (model_path.exists() and (folder / CURVE_FILE).exists()):
            record()

    progress = Progress(enabled=leads)
    while not _is_over(history, recipe):
        started = time.monotonic()
        history.append(entry := _train_epoch(trainer, history, progress))
        if leads:
            entry["valid"] = trainer.score("valid", metric)
            if len(history) == 1 or sign * entry["valid"] > sign * history[_best(history)]["valid"]:
                entry["test"] = trainer.score("test", metric)
            entry["seconds"] = time.monotonic() - started
            record()
            progress.clear()
            scores = f"loss {entry['loss']:.4f}, valid {metric} {entry['valid']:.4f}"
            print(f"epoch {len(history)}: {scores}", flush=True)
        if trainer.ranks > 1:  # all ranks must stop at the same epoch
            dist.broadcast_object_list(history)

    if leads:
        best = _best(history)
        plot_history(history, metric, folder / CURVE_FILE)
        if len(history) < recipe.epochs and not recipe.cpu_minutes:
            print(f"stopped, since {recipe.patience} epochs brought no better valid {metric}")
        has_test = len(trainer.data.splits["test"])
        test = f"test {metric} {history[best]['test']:.4f}" if has_test else "no test rows"
        valid = f"valid {metric} {history[best]['valid']:.4f}"
        print(f"best epoch {best + 1}: {valid}, {test}; saved in {model_path}")
