"""The scripts behind docs/accuracy.md, at a tiny size."""

import gzip
import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import graphormer_fast as gf
from helpers import ROOT

for module in ("rdkit", "sklearn", "matplotlib", "torch_geometric"):
    pytest.importorskip(module)

TINY = ["--config", '{"num_hidden_layers": 1, "embedding_dim": 16}']


@pytest.fixture
def accuracy(monkeypatch, capsys, tmp_path, set_threads):
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("graphormer_fast.molecules.train.epochs.plot_history", lambda *_: None)
    splits = ["train", "valid", "test"]
    rows = "".join(
        f"{'C' * (1 + i)}{'O' * (i % 2)},{i},{i % 2},{splits[i % 3]}\n" for i in range(12)
    )
    for name in ("zinc12k.csv.gz", "hiv.csv.gz"):
        text = f"smiles,penalized_logp,HIV_active,split\n{rows}"
        (tmp_path / name).write_bytes(gzip.compress(text.encode()))

    def run(flags):
        monkeypatch.setattr(sys, "argv", ["", *flags.split(), "--data", ".", *TINY])
        runpy.run_path(str(ROOT / "bench" / "accuracy.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_zinc_trains_the_recipe_of_the_docs(accuracy):
    assert "| int8 |" in accuracy("zinc --cpu-minutes 0.001")
    used = json.loads(torch.load("runs/zinc/resume.pt")["run"]["options"])
    recipe = {"preset": "slim", "loss": "mae", "batch_size": 64, "averaging": False}
    assert (recipe | {"patience": None}).items() <= used.items()
    with pytest.raises(ValueError, match="zinc-paper"):
        gf.Predictor("runs/zinc")


def test_pretraining_then_fine_tuning(accuracy):
    assert "valid loss" in accuracy("hiv-pretraining --cpu-minutes 0.001")
    assert "test ROC-AUC" in accuracy("hiv --init runs/hiv-pretraining --cpu-minutes 0.001")


def test_zinc_has_the_papers_features_and_no_held_out_molecule_to_train_on(accuracy, tmp_path):
    import accuracy as script

    rows = ["C[C@H]([NH3+])c1ccco1,train", "C[C@H](N)O,train", "C[C@@H](N)O,test", "CC,valid"]
    (tmp_path / "z.csv").write_text("smiles,split,y\n" + "".join(f"{row},2\n" for row in rows))
    options = script.TrainOptions(targets=["y"], split_column="split")
    data = script.load_zinc(script.MoleculeFile("z.csv"), options, script.with_papers_features)
    (graph,) = (data.graphs[i] for i in data.splits["train"])
    carbon = [5, 5, 0]
    assert graph["node_feat"].tolist() == [carbon, [5, 5, 1], [6, 6, 3], *[carbon] * 4, [7, 5, 0]]
    assert graph["edge_feat"][::2].tolist() == [[0], [0], [0], [1], [0], [1], [0], [0]]


def test_the_hiv_baselines_tell_alcohols_from_alkanes(accuracy):
    """Every chain comes with and without the alcohol, so that nothing else fits the labels. From
    a few unpaired molecules a network learns their lengths, and its scores are then noise."""
    import hiv_baselines

    names = ["train", "valid", "train", "test", "train"]
    rows = [f"{'C' * (8 + i)}{'O' * y},{y},{names[i % 5]}\n" for i in range(10) for y in (0, 1)]
    Path("pairs.csv").write_text("".join(["smiles,HIV_active,split\n", *rows]))
    splits = hiv_baselines.load(Path("pairs.csv"))
    for scores in (hiv_baselines.forest(splits), hiv_baselines.gin(splits, 60)):
        assert scores == {"valid": 1, "test": 1}


def test_the_defaults_against_the_forest(accuracy, monkeypatch, capsys):
    import defaults

    options = {"targets": ["penalized_logp"], "split_column": "split", "epochs": 1}
    monkeypatch.setitem(defaults.SETS, "esol", ("zinc12k.csv.gz", "RMSE", options))
    monkeypatch.setattr(sys, "argv", ["", "esol", "--data", ".", "--seeds", "1"])
    defaults.main()
    ours, forest = re.findall(r"ours ([\d.]+), forest ([\d.]+)", capsys.readouterr().out)[0]
    assert 0 < float(ours) < 12 and 0 < float(forest) < 12


def test_the_comparators_table(accuracy):
    out = accuracy("comparators --cpu-minutes 0 --epochs 2 --optimizer adamw")
    rows = re.findall(r"^\| (.+?) \| [\d,]+ \| \d* \| ([\d.]+) \|", out, re.MULTILINE)
    models = ["GCN", "GIN-VN", "DeeperGCN-VN", "GT", "GT-Wide", "ExpC", "Graphormer"]
    assert [name for name, _ in rows] == [*models, "Graphormer + ExpC"]
    chosen = re.findall(r"best epoch \d: valid MAE ([\d.]+)", out)
    assert [float(mae) for _, mae in rows[:-1]] == pytest.approx(list(map(float, chosen)), abs=1e-3)


def test_a_comparator_keeps_graphs_apart_and_ignores_their_node_order(accuracy):
    import comparators

    def outputs(model, *smiles):
        graphs = [gf.from_smiles(text) for text in smiles]
        for graph in graphs:  # the signs of real ones depend on the order
            graph["eigenvectors"] = np.zeros((graph["num_nodes"], 8), np.float32)
        return model(comparators.collate(graphs))[-1]

    for make in comparators.COMPARATORS.values():
        model = make().eval()
        alone = outputs(model, "CC(=O)N")
        torch.testing.assert_close(outputs(model, "C", "c1ccccc1", "NC(C)=O"), alone)
        assert not torch.allclose(outputs(model, "C(=O)CN"), alone)
