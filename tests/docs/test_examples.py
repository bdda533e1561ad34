"""Every example, at a tiny size."""

import re
import runpy
import sys

import pytest
import torch

from helpers import ROOT, assert_close, tiny_model

pytest.importorskip("rdkit")


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)

    def run_script(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run_script


@pytest.mark.parametrize("canonical", [False, True])
def test_only_a_canonical_model_draws_the_same_attention_for_two_spellings(
    run, tmp_path, canonical
):
    tiny_model(feature_set="ogb", canonical=canonical).save_pretrained("model")
    drawings = []
    for smiles in ("CC(=O)Nc1ccc(O)cc1", "Oc1ccc(NC(C)=O)cc1"):
        run("examples/attention_map.py", "model", smiles)
        drawings.append((tmp_path / "attention.svg").read_text())
    assert drawings[0].count("<ellipse") == 11
    assert (drawings[0] == drawings[1]) == canonical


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
    assert_close(fused(x, bias, torch.arange(9).expand(1, 9, 9) >= 6)[:, :6], expected)


def test_expressivity_report(run):
    nx = pytest.importorskip("networkx")
    graphs = [nx.circulant_graph(11, [1, step]) for step in (2, 3, 5)]
    with open("three.g6", "wb") as file:
        file.writelines(nx.to_graph6_bytes(graph, header=False) for graph in graphs)
    out = run("bench/expressivity.py", "three.g6")
    assert "on: 2 groups" in out and "off: 1 groups" in out
