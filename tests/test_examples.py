"""Every example and accuracy script, at a tiny size."""

import csv
import gzip
import json
import re
import runpy
import sys

import pytest
import torch

import graphormer_fast as gf
from helpers import ROOT, assert_close, run_python, tiny_model

pytest.importorskip("rdkit")
pytest.importorskip("matplotlib")

TRAIN = ROOT / "examples" / "train.py"
SMILES = ["C" * (1 + i % 9) + "O" * (i % 2) for i in range(60)]
TINY = ["--config", '{"num_hidden_layers": 2, "attention_dropout": 0, "activation_dropout": 0}']


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)

    def run_script(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run_script


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "table.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["smiles", "mass", "alcohol", "long", "split"])
        for i, smiles in enumerate(SMILES):
            long = "" if i % 7 == 0 else int(len(smiles) > 4)
            split = ["train", "train", "train", "valid", "test"][i % 5]
            writer.writerow([smiles, 1000 + 10 * len(smiles), i % 2, long, split])
    return [path, "--split-column", "split", "--batch-size", 12, *TINY]


def predictions(folder):
    model = gf.Graphormer.from_pretrained(folder)
    return model(gf.collate(map(gf.from_smiles, SMILES), model.config))


def test_train_without_a_file_then_draw_attention(run, tmp_path):
    assert "best epoch" in run(TRAIN, "--limit", 80, "--epochs", 1, *TINY)
    assert (tmp_path / "runs/example/curve.png").stat().st_size
    run("examples/attention_map.py", "runs/example/model", "CC(=O)Nc1ccc(O)cc1")
    assert (tmp_path / "attention.svg").read_text().count("<ellipse") == 11


def test_regression_predicts_in_the_original_units(run, table):
    run(TRAIN, *table, "--targets", "mass", "--epochs", 25)
    masses = torch.tensor([1000.0 + 10 * len(smiles) for smiles in SMILES])
    error = (predictions("runs/example/model")[:, 0] - masses).abs().mean()
    assert error < (masses - masses.mean()).abs().mean() / 2


def test_fine_tuning_on_two_binary_tasks_with_gaps_and_flag(run, table):
    tiny_model().save_pretrained("start")
    flags = ["--init", "start", "--flag-steps", 2, "--epochs", 30, "--lr", 3e-3]
    out = run(TRAIN, *table, "--targets", "alcohol", "long", *flags)
    losses = list(map(float, re.findall(r"loss ([\d.]+), valid ROC-AUC", out)))
    assert losses[-1] < losses[0] / 2
    is_alcohol = torch.tensor(["O" in smiles for smiles in SMILES])
    scores = predictions("runs/example/model")[:, 0]
    assert scores[is_alcohol].mean() > scores[~is_alcohol].mean()


def test_resuming_and_two_ranks_give_the_same_run(run, table, tmp_path, monkeypatch):
    flags = [*table, "--targets", "mass", "--epochs", 3]
    run(TRAIN, *flags, "--output", "whole")

    save = torch.save

    def killed_in_epoch_2(state, file):
        if len(state["history"]) == 2:
            raise KeyboardInterrupt
        save(state, file)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", killed_in_epoch_2)
        run(TRAIN, *flags, "--output", "resumed")
    assert (
        run(TRAIN, *flags, "--output", "resumed").count("epoch 1: loss") == 1
    )  # from the first try
    assert torch.equal(predictions("resumed/model"), predictions("whole/model"))

    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    run_python(*launcher.split(), TRAIN, *flags, "--output", "ranks")
    assert_close(predictions("ranks/model"), predictions("whole/model"))
    assert len(json.loads((tmp_path / "ranks" / "history.json").read_text())) == 3


def test_pyg_loader(run):
    pytest.importorskip("torch_geometric")
    errors = list(map(float, re.findall(r"MAE ([\d.]+)", run("examples/pyg_loader.py"))))
    assert errors[-1] < errors[0] / 2


def test_dgl_attention_equals_torchs_multihead_attention(run):
    assert "[3, 20, 64]" in run("examples/dgl_attention.py")
    fused = runpy.run_path(str(ROOT / "examples/dgl_attention.py"))["FusedBiasedMHA"](12, 3).eval()
    plain = torch.nn.MultiheadAttention(12, 3, batch_first=True)
    plain.out_proj = fused.out_proj
    projections = (fused.q_proj, fused.k_proj, fused.v_proj)
    plain.in_proj_weight.data = torch.cat([projection.weight for projection in projections])
    plain.in_proj_bias.data = torch.cat([projection.bias for projection in projections])
    x, bias = torch.randn(1, 9, 12), torch.randn(1, 9, 9, 3)
    expected, _ = plain(*[x[:, :6]] * 3, attn_mask=bias[0, :6, :6].permute(2, 0, 1))
    assert_close(fused(x, bias, torch.tensor([6]))[:, :6], expected)


@pytest.mark.parametrize(
    "name, result", [("zinc", "the mean"), ("ablation", "centrality"), ("race", "dense")]
)
def test_accuracy_runs(run, table, tmp_path, name, result):
    text = table[0].read_text().replace("mass", "penalized_logp")
    (tmp_path / "zinc12k.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert result in run(
        "bench/accuracy.py", name, "--data", ".", "--seconds", 0.3, "--epochs", 1, *TINY
    )


def test_expressivity_report(run):
    nx = pytest.importorskip("networkx")
    graphs = [nx.circulant_graph(11, [1, step]) for step in (2, 3, 5)]
    with open("three.g6", "wb") as file:
        file.writelines(nx.to_graph6_bytes(graph, header=False) for graph in graphs)
    out = run("bench/expressivity.py", "three.g6")
    assert "on: 2 groups" in out and "off: 1 groups" in out
