"""The long runs of docs/accuracy.md: python bench/accuracy.py RUN --data FOLDER.

Each resumes when it is started again.
"""

import argparse
import dataclasses
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rdkit import Chem
from torch import nn

import graphormer_fast as gf
from graphormer_fast.cli.train import add_arguments, given_options
from graphormer_fast.config import featurization_name
from graphormer_fast.featurization import KEY
from graphormer_fast.molecules.chem import Graph, to_graph
from graphormer_fast.molecules.io.files import MoleculeFile
from graphormer_fast.molecules.train.dataset import Dataset, Rules, load_dataset
from graphormer_fast.molecules.train.epochs import fit
from graphormer_fast.molecules.train.options import Recipe, TrainOptions, choose_recipe
from graphormer_fast.molecules.train.report import report_scores
from graphormer_fast.molecules.train.run import fit_graphormer
from graphormer_fast.molecules.train.trainer import Trainer, build_model, with_units

ZINC = "zinc12k.csv.gz --targets penalized_logp --split-column split"
SOAP = "--optimizer soap --lr 2e-3 --bias-lr 0.03 --local-start --warmup 0.03 --weight-decay 0.05"
SOAP += (
    ' --config {"attention_dropout":0,"activation_dropout":0,"pre_layernorm":true,'
    '"apply_graphormer_init":false}'
)
HIV = "hiv.csv.gz --targets HIV_active --split-column split --batch-size 128"
# Flags of `train`, for the slim preset.
RECIPES = {
    "zinc": f"{ZINC} {SOAP} --no-canonical --cpu-minutes 20",
    "comparators": f"{ZINC} {SOAP} --cpu-minutes 10",
    "hiv-pretraining": f"{HIV} {SOAP} --batch-size 64 --cpu-minutes 11",
    "hiv": f"{HIV} --cpu-minutes 8 --lr 3e-4 --flag-steps 2 --flag-step-size 0.001 "
    '--config {"dropout":0.1,"attention_dropout":0.1}',
}
UNCHARGED = 5  # in OGB's column of charges


def with_papers_features(mol: Any, *_: Any) -> Graph:
    """No more than the paper's ZINC tells: the orders of Kekule bonds, and each atom's element,
    charge, and the hydrogens that a SMILES spells out. OGB's features also mark the rings."""
    Chem.Kekulize(mol, clearAromaticFlags=True)
    graph = to_graph(mol, False)
    element, chirality, _degree, charge, hydrogens = graph["node_feat"].T[:5]
    in_brackets = (chirality > 0) | (charge != UNCHARGED)
    atoms = np.stack([element, charge, hydrogens * in_brackets], 1)
    return graph | {"node_feat": atoms, "edge_feat": graph["edge_feat"][:, :1], KEY: "zinc-paper"}


def without_stereo(mol: Any, canonical: bool, spelling: str) -> Graph:
    """OGB's features, less the handedness and E or Z, on which ZINC's target does not depend."""
    graph = to_graph(mol, canonical, spelling)
    graph["node_feat"][:, 1] = graph["node_feat"][:, 1] > 0
    graph["edge_feat"][:, 1] = 0
    return graph | {KEY: featurization_name("ogb-without-stereo", canonical)}


ZINC_FEATURES = {
    "zinc": ("zinc-paper", with_papers_features),
    "comparators": ("ogb-without-stereo", without_stereo),
}


def load_zinc(
    table: MoleculeFile, options: TrainOptions, features: Callable[[Any, bool, str], Graph]
) -> Dataset:
    """The file's train rows were drawn apart from its others, and repeat some of them."""
    names = []

    def featurize(mol: Any, canonical: bool, spelling: str) -> Graph:
        name = Chem.MolToSmiles(mol, isomericSmiles=False)
        graph = features(mol, canonical, spelling)
        names.append(name)
        return graph

    data = load_dataset(table, options, Rules(featurize))
    held_out = {names[i] for split in ("valid", "test") for i in data.splits[split]}
    data.splits["train"] = np.array([i for i in data.splits["train"] if names[i] not in held_out])
    print(f"{len(data.splits['train']):,} train molecules are in no other split")
    return data


@torch.no_grad()
def compare_precisions(model: gf.Graphormer, data: Dataset) -> None:
    rows = data.splits["test"]
    batch = gf.collate([data.graphs[i] for i in rows], model.config)
    exact, y = model.eval()(batch), torch.from_numpy(data.labels[rows])
    print("| Precision | Test MAE | RMS shift | Largest shift |\n|---|---|---|---|")
    for precision in ("fp32", "bf16", "int8"):
        out = gf.freeze(model, precision)(batch)
        shifts = (out - exact).abs() / exact.std()
        mae, typical = (out - y).abs().mean(), shifts.square().mean().sqrt()
        print(f"| {precision} | {mae:.4f} | {typical:.2%} | {shifts.max():.2%} |")


def train_one(data: Dataset, recipe: Recipe, name: str, folder: Path) -> Trainer:
    """Its model has the weights of the best epoch."""
    import comparators

    if name == "Graphormer":
        model = build_model(recipe, data.task)
        collate = functools.partial(gf.collate, config=model.config)
    else:
        torch.manual_seed(recipe.seed)
        model, collate = comparators.COMPARATORS[name](), comparators.collate
    trainer = Trainer(model, data, recipe, collate)
    fit(trainer, folder, lambda path: torch.save(model.state_dict(), path))
    model.load_state_dict(torch.load(folder / "model"))
    return trainer


def compare(data: Dataset, recipe: Recipe, output: Path, names: list[str] | None) -> None:
    import comparators

    data.graphs = [data.graphs[i] for i in range(len(data.graphs))]
    for graph in data.graphs:
        comparators.add_eigenvectors(graph)
    rows: dict[str, tuple[int, Any, list[Any]]] = {}
    for name in names or [*comparators.COMPARATORS, "Graphormer"]:
        print(name, flush=True)
        trainer = train_one(data, recipe, name, output / name)
        layers = [m for m in trainer.model.modules() if not isinstance(m, nn.Embedding)]
        size = sum(p.numel() for layer in layers for p in layer.parameters(recurse=False))
        epochs = len(json.loads((output / name / "history.json").read_text()))
        splits = data.splits["valid"], data.splits["test"]
        rows[name] = size, epochs, [trainer.predict(some) - data.labels[some] for some in splits]
    if {"Graphormer", "ExpC"} <= rows.keys():
        (size, _, ours), (other_size, _, theirs) = rows["Graphormer"], rows["ExpC"]
        errors = [(a + b) / 2 for a, b in zip(ours, theirs, strict=True)]
        rows["Graphormer + ExpC"] = size + other_size, "", errors
    print("| Model | Parameters | Epochs | Validation MAE | Test MAE |\n|---|---|---|---|---|")
    for name, (size, epochs, errors) in rows.items():
        maes = " | ".join(f"{abs(error).mean():.3f}" for error in errors)
        print(f"| {name} | {size:,} | {epochs} | {maes} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are those of train.")
    parser.add_argument("run", choices=RECIPES)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the data sets")
    parser.add_argument("--only", nargs="+", metavar="MODEL", help="of the comparators' table")
    own, rest = parser.parse_known_args()
    file, *flags = RECIPES[own.run].split()
    add_arguments(train_parser := argparse.ArgumentParser())
    given = given_options(train_parser.parse_args([*flags, f"--output=runs/{own.run}", *rest]))
    options = TrainOptions(**given if "init" in given else {"preset": "slim"} | given)
    torch.set_num_threads(options.threads or 1)
    table, output = MoleculeFile(own.data / file), Path(options.output)
    if own.run == "hiv-pretraining":
        from descriptors import descriptor_dataset

        data = descriptor_dataset(own.data / file)
    elif own.run == "hiv":
        data = load_dataset(table, options)
        # Under 4% are active, so most of a plain epoch's time teaches little.
        train = data.splits["train"]
        data.splits["train"] = np.r_[train, np.tile(train[data.labels[train, 0] == 1], 4)]
    else:
        feature_set, features = ZINC_FEATURES[own.run]
        options = dataclasses.replace(options, config=options.config | {"feature_set": feature_set})
        data = load_zinc(table, options, features)

    recipe = choose_recipe(options, len(data.splits["train"]), data.task.name)
    if own.run == "comparators":
        compare(data, recipe, output, own.only)
    else:
        trainer = fit_graphormer(
            data, recipe, output, torch.device("cpu"), data.training_elements()
        )
        if len(test := data.splits["test"]):
            report_scores(data, trainer.predict(test), output)
        if own.run == "zinc":
            compare_precisions(with_units(trainer.result, data.task), data)
    print(f"CPU time: {time.process_time() / 60:.1f} min, threads: {torch.get_num_threads()}")


if __name__ == "__main__":
    main()
