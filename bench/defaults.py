"""The defaults of `train` against a random forest: python bench/defaults.py SET --data FOLDER.

Both learn from the same training rows, and are scored on the same test rows.
"""

import argparse
import contextlib
import csv
import io
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from rdkit import rdBase
from rdkit.Chem import Descriptors, rdFingerprintGenerator
from sklearn import ensemble, metrics

import graphormer_fast as gf
from graphormer_fast.molecules.io.files import MoleculeFile

TOX21 = "NR-AR NR-AR-LBD NR-AhR NR-Aromatase NR-ER NR-ER-LBD NR-PPAR-gamma".split()
TOX21 += "SR-ARE SR-ATAD5 SR-HSE SR-MMP SR-p53".split()
# The file, the metric and the options of `train`.
SETS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "esol": (
        "esol.csv.gz",
        "RMSE",
        {"targets": ["measured log solubility in mols per litre"], "split_column": "split"},
    ),
    "logbb": ("logbb.sdf.gz", "RMSE", {"targets": ["logBB"]}),
    "tox21": ("tox21.csv.gz", "ROC-AUC", {"targets": TOX21, "limit": 2000}),
}


def features(mol: Any) -> Any:
    """Morgan counts and all of RDKit's descriptors."""
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=1024)
    described = np.nan_to_num(list(Descriptors.CalcMolDescriptors(mol, np.nan).values()))
    return np.r_[morgan.GetCountFingerprintAsNumPy(mol), described.clip(-1e30, 1e30)]


def forest(x: Any, rows: list[dict[str, str]], targets: list[str], metric: str, seed: int) -> float:
    """The mean over the targets of the test score. `rows` are a run's predictions.csv."""
    split, scores = np.array([row["split"] for row in rows]), []
    for target in targets:
        y = np.array([row[f"input_{target}"] or "nan" for row in rows], float)
        train, test = ((split == name) & ~np.isnan(y) for name in ("train", "test"))
        if metric == "RMSE":
            model = ensemble.RandomForestRegressor(200, max_features=0.3, random_state=seed)
            predicted = model.fit(x[train], y[train]).predict(x[test])
            scores.append(metrics.root_mean_squared_error(y[test], predicted))
        elif np.ptp(y[test]) > 0:
            model = ensemble.RandomForestClassifier(200, random_state=seed)
            predicted = model.fit(x[train], y[train]).predict_proba(x[test])[:, 1]
            scores.append(metrics.roc_auc_score(y[test], predicted))
    return float(np.mean(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the data sets")
    parser.add_argument("--seeds", type=int, default=3, help="each draws a model and a split")
    args = parser.parse_args()
    name, metric, options = SETS[args.set]
    rdBase.DisableLog("rdApp.*")
    x, results = None, []
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as folder:
            started = time.process_time()
            with contextlib.redirect_stdout(io.StringIO()):
                run = {"output": folder, "seed": seed, "split_seed": seed, "threads": 1}
                scores = gf.train(args.data / name, device="cpu", **run, **options)
            seconds = time.process_time() - started
            with Path(folder, "predictions.csv").open(encoding="utf-8", newline="") as file:
                rows = list(csv.DictReader(file))
        if x is None:
            pairs = zip(MoleculeFile(args.data / name), rows, strict=False)
            x = np.array([features(row.mol()) for row, written in pairs if written["split"]])
        rows = [row for row in rows if row["split"]]
        ours = np.mean([found[metric] for found in scores.values() if metric in found])
        results.append([ours, forest(x, rows, options["targets"], metric, seed), seconds])
        print("seed {}: ours {:.3f}, forest {:.3f}, {:.0f} CPU s".format(seed, *results[-1]))
    mean, std = np.mean(results, 0), np.std(results, 0, ddof=args.seeds > 1)
    cells = [f"{mean[i]:.3f} ± {std[i]:.3f}" for i in (0, 1)]
    print(f"| {args.set} | {metric} | {' | '.join(cells)} | {mean[2]:.0f} |")


if __name__ == "__main__":
    main()
