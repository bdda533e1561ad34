"""A new model for a task, and one step of its training."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..config import GraphormerConfig
from ..dialects import PADDING_SHIFT
from ..model import Graphormer
from ..modules import GraphAttnBias
from .chem import Graph
from .soap import Soap, suits_soap
from .tasks import Task

# For --local-start: the distances that the heads take turns to favour, and how strongly.
_FAVOURED_DISTANCES, _SLOPE, _FLOOR = (1, 2, 1, 3), 3, -8


def build_model(args: argparse.Namespace, task: Task) -> Graphormer:
    names = {"target_names": task.targets} if args.target_names else {}
    fields = args.config | task.config_fields() | names | {"canonical": args.canonical}
    torch.manual_seed(args.seed)
    try:
        if args.init:
            model = Graphormer.from_pretrained(args.init, new_head=True, **fields)
        else:
            model = Graphormer(GraphormerConfig.preset(args.preset, **fields))
    except TypeError as error:
        raise ValueError(f"--config: {error}") from None
    nn.init.constant_(model.classifier.lm_output_learned_bias, task.first_bias())
    if args.local_start:
        _start_local(model.encoder.graph_encoder.graph_attn_bias.spatial_pos_encoder.weight)
    return model


@torch.no_grad()
def _start_local(spatial: Tensor) -> None:
    """Lets three heads in four begin as message passing, which takes long to learn from zero."""
    by_distance = spatial[PADDING_SHIFT:]
    for head in range(math.ceil(0.75 * spatial.shape[1])):
        away = torch.arange(len(by_distance)) - _FAVOURED_DISTANCES[head % len(_FAVOURED_DISTANCES)]
        by_distance[:, head] = (-_SLOPE * away.abs()).clamp(min=_FLOOR)


def labels_of(graphs: list[Graph]) -> Tensor:
    return torch.from_numpy(np.array([graph["y"] for graph in graphs], np.float32))


@dataclass
class Trainer:
    """The paper's recipe: AdamW, gradient clipping, linear warm-up and decay, and FLAG."""

    model: nn.Module
    task: Task
    args: argparse.Namespace
    collate: Callable[[list[Graph]], Any]

    def __post_init__(self) -> None:
        self.device = next(self.model.parameters()).device
        self.rank, self.ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self._make_optimizers()
        self._parallel: nn.Module = self.model
        if self.ranks > 1:
            self._parallel = nn.parallel.DistributedDataParallel(self.model)

    def _make_optimizers(self) -> None:
        args = self.args
        matrices: list[Tensor] = []
        tables: list[Tensor] = []
        for module in self.model.modules():
            if args.optimizer == "soap" and not isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
                matrices += filter(suits_soap, module.parameters(recurse=False))
            if args.bias_lr and isinstance(module, GraphAttnBias):
                tables += module.parameters()
        apart = {*matrices, *tables}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.model.parameters() if p not in apart]}
        ]
        self._peak_rates = [args.lr]
        if tables:
            groups.append({"params": tables, "weight_decay": 0})
            self._peak_rates.append(args.bias_lr)
        self._adam = torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True)
        self._soap = Soap(matrices, args.weight_decay)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self._adam.state_dict(),
            "soap": self._soap.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self._adam.load_state_dict(state["optimizer"])
        self._soap.state = state.get("soap", self._soap.state)

    def step(self, graphs: list[Graph], done: float) -> float:
        """One update on all ranks' graphs, when this share of the training is done."""
        args = self.args
        rate = done / args.warmup if done < args.warmup else (1 - done) / (1 - args.warmup)
        for group, peak in zip(self._adam.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * rate
        # DDP averages over ranks. A rank without graphs repeats one, with no weight.
        mine = graphs[self.rank :: self.ranks]
        weight = bool(mine) * self.ranks / max(int((~labels_of(graphs).isnan()).sum()), 1)
        mine = mine or graphs[:1]
        batch, y = self.collate(mine), labels_of(mine).to(self.device)

        if not self.model.training:
            self.model.train()
        self.model.zero_grad()
        perturb, size = None, args.flag_step_size
        if args.flag_steps > 1:
            shape = (batch.num_nodes, cast(Graphormer, self.model).config.embedding_dim)
            perturb = torch.empty(shape, device=self.device).uniform_(-size, size).requires_grad_()
        for _ in range(args.flag_steps):
            loss = self.task.summed_loss(self._parallel(batch, perturb), y) * weight
            (loss / args.flag_steps).backward()
            if perturb is not None and perturb.grad is not None:
                perturb = (perturb.detach() + size * perturb.grad.sign()).requires_grad_()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), args.clip, foreach=True)
        if not norm.isfinite():
            raise ValueError("the training diverged: the gradient is not finite; lower --lr")
        self._adam.step()
        self._soap.step(args.lr * rate)
        return loss.item()

    @torch.no_grad()
    def outputs(self, graphs: list[Graph]) -> Tensor:
        self.model.eval()
        size = self.args.batch_size
        batches = (self.collate(graphs[i : i + size]) for i in range(0, len(graphs), size))
        return torch.cat([self.model(batch) for batch in batches]).cpu()

    def score(self, graphs: list[Graph], metric: str) -> float:
        """The loss, or a score's mean over the targets that have it. NaN if there is none."""
        if not graphs:
            return math.nan
        out, y = self.outputs(graphs), labels_of(graphs)
        if not out.isfinite().all():
            raise ValueError("the training diverged: the outputs are not finite; lower --lr")
        if metric == "loss":
            return float(self.task.summed_loss(out, y) / (~y.isnan()).sum())
        found = [scores[metric] for scores in self.task.scores(out, y).values() if metric in scores]
        return float(np.mean(found)) if found else math.nan
