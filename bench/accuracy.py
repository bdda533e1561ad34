"""The accuracy runs of docs/accuracy.md: python bench/accuracy.py RUN --data FOLDER."""

import argparse
import json
import runpy
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import graphormer_fast as gf
from graphormer_fast import reference

train = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train.py")))

ZINC = "zinc12k.csv.gz --targets penalized_logp --split-column split --lr 7e-4"
RECIPES = {
    "zinc": f"{ZINC} --epochs 80",
    "ablation": f"{ZINC} --epochs 20",
    "race": ZINC,
    "hiv": "hiv.csv.gz --targets HIV_active --split-column split --epochs 14 --batch-size 128 "
    '--lr 6e-4 --flag-steps 2 --flag-step-size 0.001 --config {"dropout":0.1,"pre_layernorm":true}',
    "pcqm": "pcqm4mv2_2k.csv.gz --targets homolumogap --preset small --epochs 4 --lr 2e-4",
}
# The tables that an ablation holds at zero.
ABLATIONS = {
    "none": (),
    "spatial": ("spatial_pos_encoder",),
    "edge": ("edge_encoder",),
    "centrality": ("in_degree_encoder", "out_degree_encoder"),
}


def ablate(args: argparse.Namespace, splits: dict[str, list[Any]]) -> None:
    for name, tables in ABLATIONS.items():
        print(f"left out: {name}")
        model = train.build_model(args, splits["train"])
        for key, parameter in model.named_parameters():
            if key.split(".")[-2] in tables:
                parameter.requires_grad_(False).zero_()
        train.fit(argparse.Namespace(**vars(args) | {"output": args.output / name}), model, splits)


def race_one(
    args: argparse.Namespace, splits: dict[str, list[Any]], dense: bool, seconds: float
) -> list[dict[str, float]]:
    """Trains for `seconds` of this process's CPU time, collation included and scoring not."""
    model = train.build_model(args, splits["train"])
    config, collate = model.config, reference.dense_batch if dense else gf.collate
    if dense:
        model = reference.DenseGraphormer(config, model.state_dict())
    trainer = train.Trainer(model, config, args, lambda graphs: collate(graphs, config))
    trainer.collate(splits["train"][:2])  # numba compiles outside the clock
    batches = (b for e in range(10**6) for b in train.epoch_batches(splits["train"], args, e))
    spent, steps, curve = 0.0, 0, []
    for mark in np.linspace(0, seconds, 11)[1:]:
        while spent < mark:
            started = time.process_time()
            trainer.step(next(batches), spent / seconds)
            spent += (time.process_time() - started) / torch.get_num_threads()
            steps += 1
        curve.append({"seconds": spent, "steps": steps, "valid": trainer.score(splits["valid"])})
        if curve[-1]["valid"] == min(point["valid"] for point in curve):
            curve[-1]["test"] = trainer.score(splits["test"])
    return curve


def race(args: argparse.Namespace, splits: dict[str, list[Any]], seconds: float) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    args.output.mkdir(parents=True, exist_ok=True)
    for name, dense in (("graphormer_fast", False), ("dense reference", True)):
        curve = race_one(args, splits, dense, seconds)
        print(name, json.dumps(min(curve, key=lambda point: point["valid"])), flush=True)
        minutes = [point["seconds"] / 60 for point in curve]
        axes.plot(minutes, [point["valid"] for point in curve], marker=".", label=name)
    axes.set(xlabel="minutes of training", ylabel="ZINC validation MAE")
    axes.legend()
    figure.savefig(args.output / "race.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to train.py.")
    parser.add_argument("run", choices=RECIPES)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the data sets")
    parser.add_argument("--seconds", type=float, default=600, help="for each side of the race")
    own, rest = parser.parse_known_args()
    file, *flags = RECIPES[own.run].split()
    args = train.parse_arguments([str(own.data / file), *flags, f"--output=runs/{own.run}", *rest])
    splits = train.load_splits(args)
    if own.run == "hiv":
        # Under 4% are active, so most of a plain epoch's time teaches little.
        splits["train"] += 4 * [graph for graph in splits["train"] if graph["y"] == [1]]
    if own.run == "ablation":
        ablate(args, splits)
    elif own.run == "race":
        race(args, splits, own.seconds)
    else:
        model = train.build_model(args, splits["train"])
        train.fit(args, model, splits)
        if model.config.target_mean:
            y = np.array([graph["y"] for graph in splits["test"]])
            print(
                f"predicting the mean: test MAE {np.abs(y - model.config.target_mean).mean():.4f}"
            )
    print(f"CPU time: {time.process_time() / 60:.1f} min, threads: {torch.get_num_threads()}")


if __name__ == "__main__":
    main()
