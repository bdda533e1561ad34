"""Trains Graphormer on a table of SMILES and saves the epoch that validates best.

    python examples/train.py                                   # learns logP on RDKit's NCI sample
    python examples/train.py data.csv --targets activity --split-column split --output runs/mine
    torchrun --nproc-per-node 2 examples/train.py data.csv --targets activity

Run the same command again to resume after the last finished epoch.
"""

import argparse
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import graphormer_fast as gf
from graphormer_fast.atomic import replacing
from graphormer_fast.molecule_files import MoleculeFile, add_reader_flags, example_molecules
from graphormer_fast.progress import Progress

SPLITS = {"train": "train", "valid": "valid", "val": "valid", "validation": "valid", "test": "test"}
MISSING = ("", "na", "n/a", "nan", "null", "none")
Graph = dict[str, Any]


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", nargs="?", help="CSV, TSV or SDF; an empty target cell is a missing label")
    add("--targets", nargs="+", metavar="COLUMN")
    add("--split-column", help="holds train, valid or test (default: a random 80/10/10 split)")
    add("--task", choices=["regression", "binary"], help="default: binary if all labels are 0 or 1")
    add("--decimal", choices=".,", default=".", help="the targets' decimal mark")
    add("--limit", type=int, help="use only the first rows")
    add("--output", type=Path, default=Path("runs/example"))
    add("--preset", default="slim")
    add("--init", metavar="CHECKPOINT", help="fine-tune this model, with a new head")
    add("--config", type=json.loads, default={}, help='JSON overrides, such as {"dropout": 0.1}')
    add("--epochs", type=int, default=5)
    add("--batch-size", type=int, default=64, help="over all ranks")
    add("--lr", type=float, default=1e-3, help="the peak learning rate")
    add("--warmup", type=float, default=0.1, help="as a share of all steps")
    add("--weight-decay", type=float, default=0.01)
    add("--clip", type=float, default=5.0, help="the largest gradient norm")
    add("--flag-steps", type=int, default=1, help="above 1, FLAG's ascent steps per batch")
    add("--flag-step-size", type=float, default=1e-3)
    add("--seed", type=int, default=0)
    add_reader_flags(parser)
    args = parser.parse_args(argv)
    if args.file and not args.targets:
        parser.error("name the target columns with --targets")
    if min(args.epochs, args.batch_size, args.flag_steps) < 1:
        parser.error("--epochs, --batch-size and --flag-steps must be at least 1")
    return args


def parse_label(cell: str, decimal: str, where: str) -> float:
    if cell.casefold() in MISSING:
        return math.nan
    try:
        value = float({"true": "1", "false": "0"}.get(cell.casefold(), cell.replace(decimal, ".")))
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (decimal == "," and "." in cell):
        raise ValueError(f"{where}: {cell!r} is not a number with --decimal {decimal}")
    return value


def load_splits(args: argparse.Namespace) -> dict[str, list[Graph]]:
    from rdkit.Chem import Crippen, MolFromSmiles

    table = MoleculeFile.from_flags(args.file, args) if args.file else example_molecules()
    targets = [table.column(name) for name in args.targets] if args.file else []
    split_column = table.column(args.split_column) if args.split_column else None
    random = np.random.default_rng(args.seed)
    splits: dict[str, list[Graph]] = {"train": [], "valid": [], "test": []}
    for row in itertools.islice(table, args.limit):
        where = f"{table.path.name}, line {row.line}"
        try:
            graph = row.graph()
        except ValueError as error:
            print(f"skipping {where}: {error}", file=sys.stderr)
            continue
        graph["y"] = [parse_label(row.cells[i], args.decimal, where) for i in targets]
        if not args.file:
            graph["y"] = [Crippen.MolLogP(MolFromSmiles(row.molecule))]
        if split_column is None:
            split = str(random.choice(list(splits), p=[0.8, 0.1, 0.1]))
        elif not (split := SPLITS.get(row.cells[split_column].casefold(), "")):
            raise ValueError(f"{where}: {row.cells[split_column]!r} is not train, valid or test")
        splits[split].append(graph)
    for name in ("train", "valid"):
        if not splits[name]:
            raise ValueError(f"{table.path} has no {name} rows")
    return splits


def build_model(args: argparse.Namespace, train: list[Graph]) -> gf.Graphormer:
    labels = np.array([graph["y"] for graph in train])
    all_binary = np.isin(labels[~np.isnan(labels)], (0, 1)).all()
    fields: dict[str, Any] = {"num_classes": labels.shape[1], **args.config}
    if args.task == "binary" and not all_binary:
        raise ValueError("--task binary needs labels that are 0, 1 or missing")
    if all_binary and args.task != "regression":
        fields["problem_type"] = "multi_label_classification"
    else:
        # The model undoes this scaling itself, so it predicts in the targets' own units.
        std = np.nanstd(labels, axis=0)
        fields["problem_type"] = "regression"
        fields["target_mean"] = np.nanmean(labels, axis=0)
        fields["target_std"] = np.where(std > 0, std, 1)
    torch.manual_seed(args.seed)
    if args.init:
        return gf.Graphormer.from_pretrained(args.init, new_head=True, **fields)
    return gf.Graphormer(gf.GraphormerConfig.preset(args.preset, **fields))


def summed_loss(out: Tensor, y: Tensor, config: gf.GraphormerConfig) -> Tensor:
    """Over the labels that are present: scaled absolute error, or cross-entropy."""
    present, y = ~y.isnan(), y.nan_to_num()
    if config.problem_type == "regression":
        losses = (out - y).abs() / out.new_tensor(config.target_std)
    else:
        losses = F.binary_cross_entropy_with_logits(out, y, reduction="none")
    return (losses * present).sum()


def roc_auc(scores: Tensor, y: Tensor) -> float:
    negatives, positives = scores[y == 0].sort().values, scores[y == 1]
    beaten = sum(torch.searchsorted(negatives, positives, right=right) for right in (False, True))
    return float(torch.as_tensor(beaten).double().mean() / (2 * len(negatives)))


@dataclass
class Trainer:
    """The paper's recipe: AdamW, gradient clipping, linear warm-up and decay, and FLAG."""

    model: nn.Module
    config: gf.GraphormerConfig
    args: argparse.Namespace
    collate: Callable[[list[Graph]], Any]

    def __post_init__(self) -> None:
        self.device = next(self.model.parameters()).device
        self.rank, self.ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), weight_decay=self.args.weight_decay, fused=True
        )
        self.parallel: nn.Module = self.model
        if self.ranks > 1:
            self.parallel = nn.parallel.DistributedDataParallel(self.model)

    def labels(self, graphs: list[Graph]) -> Tensor:
        return torch.tensor([graph["y"] for graph in graphs])

    def step(self, graphs: list[Graph], done: float) -> float:
        """One update on all ranks' graphs, when this share of the training is done."""
        args = self.args
        rate = done / args.warmup if done < args.warmup else (1 - done) / (1 - args.warmup)
        self.optimizer.param_groups[0]["lr"] = args.lr * rate
        # DDP averages over ranks. A rank without graphs repeats one, with no weight.
        mine = graphs[self.rank :: self.ranks]
        weight = bool(mine) * self.ranks / max(int((~self.labels(graphs).isnan()).sum()), 1)
        mine = mine or graphs[:1]
        batch, y = self.collate(mine), self.labels(mine).to(self.device)

        self.model.train()
        self.optimizer.zero_grad()
        perturb, size = None, args.flag_step_size
        if args.flag_steps > 1:
            shape = (batch.num_nodes, self.config.embedding_dim)
            perturb = torch.empty(shape, device=self.device).uniform_(-size, size).requires_grad_()
        for _ in range(args.flag_steps):
            loss = summed_loss(self.parallel(batch, perturb), y, self.config) * weight
            (loss / args.flag_steps).backward()
            if perturb is not None and perturb.grad is not None:
                perturb = (perturb.detach() + size * perturb.grad.sign()).requires_grad_()
        nn.utils.clip_grad_norm_(self.model.parameters(), args.clip, foreach=True)
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def score(self, graphs: list[Graph]) -> float:
        """MAE or ROC-AUC, averaged over the tasks for which it exists."""
        if not graphs:
            return math.nan
        self.model.eval()
        size = self.args.batch_size
        parts = [
            self.model(self.collate(graphs[i : i + size])) for i in range(0, len(graphs), size)
        ]
        out, y = torch.cat(parts).cpu(), self.labels(graphs)
        if self.config.problem_type == "regression":
            return float((out - y).abs().nanmean(0).nanmean())
        return float(torch.tensor(list(map(roc_auc, out.T, y.T))).nanmean())


def epoch_batches(graphs: list[Graph], args: argparse.Namespace, epoch: int) -> list[list[Graph]]:
    order = np.random.default_rng([args.seed, epoch]).permutation(len(graphs))
    starts = range(0, len(graphs), args.batch_size)
    return [[graphs[i] for i in order[start : start + args.batch_size]] for start in starts]


def plot(history: list[dict[str, float]], metric: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    panels = {"loss": "training loss", "valid": f"validation {metric}"}
    for axes, (key, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.plot(range(1, len(history) + 1), [entry[key] for entry in history], marker=".")
        axes.set(xlabel="epoch", ylabel=label)
    figure.savefig(path)


def fit(args: argparse.Namespace, model: gf.Graphormer, splits: dict[str, list[Graph]]) -> None:
    """Writes model/, curve.png, history.json and resume.pt under args.output."""
    config, device = model.config, next(model.parameters()).device
    trainer = Trainer(model, config, args, lambda graphs: gf.collate(graphs, config).to(device))
    metric, better = ("MAE", min) if config.problem_type == "regression" else ("ROC-AUC", max)
    recipe = repr({key: value for key, value in vars(args).items() if key != "output"})
    resume = args.output / "resume.pt"
    history: list[dict[str, float]] = []
    if resume.exists():
        state = torch.load(resume, map_location=device, weights_only=True)
        if state["recipe"] != recipe:
            raise ValueError(f"{resume} is from a run with other options; choose another --output")
        model.load_state_dict(state["model"])
        trainer.optimizer.load_state_dict(state["optimizer"])
        history = state["history"]

    progress = Progress(enabled=trainer.rank == 0)
    for epoch in range(len(history), args.epochs):
        started = time.monotonic()
        torch.manual_seed(
            int(np.random.default_rng([args.seed, epoch, trainer.rank]).integers(2**62))
        )
        batches, losses = epoch_batches(splits["train"], args, epoch), []
        for i, graphs in enumerate(batches):
            done = (epoch + (i + 0.5) / len(batches)) / args.epochs
            losses.append(trainer.step(graphs, done))
            progress.show(done, f"epoch {epoch + 1}, loss {np.mean(losses):.4f}")
        if trainer.rank > 0:
            continue
        entry = {"loss": float(np.mean(losses)), "valid": trainer.score(splits["valid"])}
        if math.isnan(entry["valid"]):
            raise ValueError(f"the validation {metric} is undefined: too few labels, or divergence")
        history.append(entry)
        if better(history, key=lambda e: e["valid"]) is entry:
            entry["test"] = trainer.score(splits["test"])
            model.save_pretrained(args.output / "model")
        entry["seconds"] = time.monotonic() - started
        with replacing(resume) as file:
            state = {"model": model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
            torch.save(state | {"recipe": recipe, "history": history}, file)
        (args.output / "history.json").write_text(json.dumps(history, indent=1))
        progress.clear()
        print(
            f"epoch {epoch + 1}: loss {entry['loss']:.4f}, valid {metric} {entry['valid']:.4f}",
            flush=True,
        )

    if trainer.rank == 0:
        best = better(history, key=lambda e: e["valid"])
        plot(history, metric, args.output / "curve.png")
        print(
            f"best epoch {history.index(best) + 1}: valid {metric} {best['valid']:.4f}, "
            f"test {metric} {best['test']:.4f}; saved in {args.output / 'model'}"
        )


def main() -> None:
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        splits = load_splits(args)
        fit(args, build_model(args, splits["train"]).to(device), splits)
    except (ValueError, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
