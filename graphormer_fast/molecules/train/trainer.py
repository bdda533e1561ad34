"""A new model for a task, and the steps of its training."""

import copy
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ...config import OGB, GraphormerConfig
from ...data.graphs import Array
from ...dialects import PADDING_SHIFT
from ...model import Graphormer
from ...modules import GraphAttnBias
from ..batching import autocast, cut_batches
from ..chem import Graph
from ..predict.outputs import decode, with_scale
from .dataset import Dataset
from .options import Recipe
from .soap import Soap, suits_soap
from .tasks import Task

# For --local-start: the distances that the heads take turns to favour, and how strongly.
_FAVOURED_DISTANCES, _SLOPE, _FLOOR = (1, 2, 1, 3), 3, -8
_MOST_LOADER_WORKERS = 4
# The time constant of the moving average of the weights.
_AVERAGED_EPOCHS = 2
_DIVERGED = "the training diverged: the {} not finite; lower --lr"

Step = tuple[list[tuple[Any, Tensor]], float]
"""This rank's batches for one update, each with its labels, and the factor for their loss."""


def build_model(recipe: Recipe, task: Task) -> Graphormer:
    """The model learns standardized targets. `with_units` makes it predict in their own units."""
    fields = {"feature_set": OGB} | recipe.config | task.config_fields()
    fields |= {"target_names": task.targets, "canonical": recipe.canonical}
    fields |= {"target_mean": None, "target_std": None}
    if recipe.dialect:
        fields["dialect"] = recipe.dialect
    torch.manual_seed(recipe.seed)
    try:
        if recipe.init:
            model = Graphormer.from_pretrained(recipe.init, new_head=True, **fields).float()
        else:
            model = Graphormer(GraphormerConfig.preset(recipe.preset, **fields))
    except TypeError as error:
        raise ValueError(f"--config: {error}") from None
    nn.init.constant_(model.classifier.lm_output_learned_bias, task.initial_bias())
    if recipe.local_start:
        _start_local(model.encoder.graph_encoder.graph_attn_bias.spatial_pos_encoder.weight)
    return model


def with_units(model: Graphormer, task: Task) -> Graphormer:
    """A copy of the model that predicts in the targets' own units."""
    fields = task.config_fields()
    return with_scale(model, fields.get("target_mean"), fields.get("target_std"))


@torch.no_grad()
def _start_local(spatial: Tensor) -> None:
    """Lets three heads in four begin as message passing, which takes long to learn from zero."""
    by_distance = spatial[PADDING_SHIFT:]
    for head in range(math.ceil(0.75 * spatial.shape[1])):
        away = torch.arange(len(by_distance)) - _FAVOURED_DISTANCES[head % len(_FAVOURED_DISTANCES)]
        by_distance[:, head] = (-_SLOPE * away.abs()).clamp(min=_FLOOR)


def loader_workers(device: torch.device) -> int:
    """A GPU is fed by other processes. On a CPU they would compete with the model for cores."""
    return 0 if device.type == "cpu" else min(torch.get_num_threads(), _MOST_LOADER_WORKERS)


def _collate_step(
    graphs: Any, y: Tensor, collate: Callable[..., Any], rank: int, ranks: int, rows: Array
) -> Step:
    """This rank's share of the rows of one update. It runs in a data loader's workers."""
    mine = rows[rank::ranks]
    # DDP averages over the ranks. A rank without rows repeats one, with no weight.
    weight = bool(len(mine)) * ranks / max(int((~y[rows].isnan()).sum()), 1)
    mine = mine if len(mine) else rows[:1]
    chosen = [graphs[i] for i in mine]
    parts = cut_batches([graph["num_nodes"] for graph in chosen], len(chosen))
    return [(collate(chosen[part]), y[mine[part]]) for part in parts], weight


@dataclass
class Trainer:
    """AdamW or SOAP, with gradient clipping, linear warm-up and decay, and FLAG."""

    model: nn.Module
    data: Dataset
    recipe: Recipe
    collate: Callable[[list[Graph]], Any]
    """Makes a batch on the CPU. It must pickle, to reach a data loader's workers."""

    def __post_init__(self) -> None:
        self.device = next(self.model.parameters()).device
        self.rank, self.ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self._y = self.data.task.encode(self.data.labels)
        self._head = GraphormerConfig(**self.data.task.config_fields())
        self.result: Any = copy.deepcopy(self.model) if self.recipe.averaging else self.model
        """The model that is scored and saved."""
        self._make_optimizers()
        self._parallel: Any = self.model
        if self.ranks > 1:
            self._parallel = nn.parallel.DistributedDataParallel(self.model)

    def _make_optimizers(self) -> None:
        recipe = self.recipe
        matrices: list[Tensor] = []
        tables: list[Tensor] = []
        for module in self.model.modules():
            is_table = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
            if recipe.optimizer == "soap" and not is_table:
                matrices += filter(suits_soap, module.parameters(recurse=False))
            if recipe.bias_lr and isinstance(module, GraphAttnBias):
                tables += module.parameters()
        apart = {*matrices, *tables}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.model.parameters() if p not in apart]}
        ]
        self._peak_rates = [recipe.lr]
        if tables and recipe.bias_lr:
            groups.append({"params": tables, "weight_decay": 0})
            self._peak_rates.append(recipe.bias_lr)
        self._adam = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
        self._soap = Soap(matrices, recipe.weight_decay)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self._adam.state_dict(),
            "soap": self._soap.state,
            "result": self.result.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.result.load_state_dict(state.get("result", state["model"]))
        self._adam.load_state_dict(state["optimizer"])
        self._soap.state = state.get("soap", self._soap.state)

    def check_graphs(self) -> None:
        """Names a row that does not fit the model now, and not in the middle of an epoch."""
        graphs = self.data.graphs
        for part in cut_batches([graph["num_nodes"] for graph in graphs], self.recipe.batch_size):
            try:
                self.collate([graphs[i] for i in range(part.start, part.stop)])
            except ValueError as error:
                if not (found := re.match(r"(?s)graph (\d+)(.*)", str(error))):
                    raise
                raise ValueError(self.data.where(part.start + int(found[1])) + found[2]) from None

    def steps(self, rows: Array, shared: bool) -> DataLoader[Any]:
        """Yields a `Step` for each `batch_size` rows. If `shared`, the ranks divide them."""
        size = self.recipe.batch_size
        groups: Any = [rows[start : start + size] for start in range(0, len(rows), size)]
        share = (self.rank, self.ranks) if shared else (0, 1)
        collate = functools.partial(_collate_step, self.data.graphs, self._y, self.collate, *share)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            return DataLoader(
                groups,
                batch_size=None,
                collate_fn=collate,
                num_workers=loader_workers(self.device),
                pin_memory=self.device.type == "cuda",
                generator=torch.Generator(),  # so that it draws nothing from dropout's generator
            )

    def _on_device(self, step: Step) -> Iterator[tuple[Any, Tensor]]:
        for batch, y in step[0]:
            if self.device.type != "cpu":
                batch, y = (x.to(self.device, non_blocking=True) for x in (batch, y))
            yield batch, y

    def update(self, step: Step, done: float) -> Tensor:
        """One update, when this share of the training is done.

        Returns the loss, which is NaN if the gradient was not finite. Nothing here reads a
        value from the device, so the CPU can run ahead of it.
        """
        recipe = self.recipe
        warmup = recipe.warmup
        rate = done / warmup if done < warmup or warmup == 1 else (1 - done) / (1 - warmup)
        for group, peak in zip(self._adam.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * rate
        if not self.model.training:
            self.model.train()
        self.model.zero_grad()
        losses = [
            self._backward(batch, y, step[1], is_last=i == len(step[0]) - 1)
            for i, (batch, y) in enumerate(self._on_device(step))
        ]
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip, foreach=True)
        self._adam.step()
        try:
            self._soap.step(recipe.lr * rate)
        except torch.linalg.LinAlgError:
            raise ValueError(_DIVERGED.format("gradient is")) from None
        if recipe.averaging:
            self._update_average()
        return sum(losses, 0 * norm)

    @torch.no_grad()
    def _update_average(self) -> None:
        per_epoch = math.ceil(len(self.data.splits["train"]) / self.recipe.batch_size)
        weight = 1 / min(self._soap.state["steps"], _AVERAGED_EPOCHS * per_epoch)
        torch._foreach_lerp_([*self.result.parameters()], [*self.model.parameters()], weight)

    def _backward(self, batch: Any, y: Tensor, weight: float, is_last: bool) -> Tensor:
        """Adds one batch's gradients. FLAG repeats it, with an ascent on a perturbation."""
        passes, size, perturb = self.recipe.flag_steps, self.recipe.flag_step_size, None
        if passes > 1:
            shape = (batch.num_nodes, cast(Graphormer, self.model).config.embedding_dim)
            perturb = torch.empty(shape, device=self.device).uniform_(-size, size).requires_grad_()
        for i in range(passes):
            # The ranks may have different numbers of batches, so only the last pass is averaged.
            averages = self.ranks == 1 or (is_last and i == passes - 1)
            with nullcontext() if averages else self._parallel.no_sync():
                with autocast(self.device, self.recipe.precision):
                    outputs = self._parallel(batch, perturb)
                loss = self.data.task.summed_loss(outputs.float(), y, self.recipe.loss) * weight
                (loss / passes).backward()
            if perturb is not None and perturb.grad is not None:
                perturb = (perturb.detach() + size * perturb.grad.sign()).requires_grad_()
        return loss.detach()

    @torch.no_grad()
    def _outputs(self, rows: Array) -> Tensor:
        self.result.eval()
        batches = (batch for step in self.steps(rows, False) for batch, _ in self._on_device(step))
        outputs = torch.cat([self.result(batch) for batch in batches]).cpu()
        require_finite(outputs, "outputs are")
        return outputs

    def predict(self, rows: Array) -> Array:
        """[rows, outputs]: probabilities, or values in the targets' units."""
        return decode(self._outputs(rows), self._head)

    def score(self, split: str, metric: str) -> float:
        """The loss, or a score's mean over the targets that have it. NaN if there is none."""
        rows, task = self.data.splits[split], self.data.task
        if not len(rows):
            return math.nan
        if metric == "loss":
            y = self._y[rows]
            loss = task.summed_loss(self._outputs(rows), y, self.recipe.loss)
            return float(loss / (~y.isnan()).sum())
        by_target = task.scores(self.predict(rows), self.data.labels[rows]).values()
        found = [scores[metric] for scores in by_target if metric in scores]
        return float(np.mean(found)) if found else math.nan


def require_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise ValueError(_DIVERGED.format(what))
