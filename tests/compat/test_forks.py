"""The collators' options for forks, and the snippets of docs/collators.md."""

import functools
import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from graphormer_fast import algos
from graphormer_fast.compat import fairseq, hf
from helpers import ROOT, adjacency_of, golden_graphs, random_graphs, tiny_config

SIZES = (5, 1, 9)


def graphs_with(**makers):
    return [
        graph | {name: make(graph["num_nodes"]) for name, make in makers.items()}
        for graph in random_graphs(*SIZES)
    ]


def collate(graphs, raw, max_node=512, **options):
    if not raw:
        floats = options.get("float_features")
        graphs = [fairseq.preprocess_item(graph, float_features=floats) for graph in graphs]
    return fairseq.collator(graphs, max_node, 5, 1024, on_the_fly_processing=raw, **options)


def assert_padded(found, rows):
    assert found.shape[:2] == (len(rows), max(map(len, rows)))
    for slot, expected in zip(found, rows, strict=True):
        torch.testing.assert_close(slot[: len(expected)], expected, rtol=0, atol=0)
        assert not slot[len(expected) :].any()


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("rule", ["offset", "raw"])
def test_float_features(raw, rule):
    graphs = graphs_with(node_feat=lambda n: torch.randn(n, 4))
    rows = [graph["node_feat"].clone() for graph in graphs]
    batch = collate(graphs, raw, float_features=rule)
    torch.testing.assert_close([graph["node_feat"] for graph in graphs], rows)
    if rule == "offset":  # in two steps, as Graphormer-IR rounds
        rows = [x + torch.tensor([1, 513, 1025, 1537]) + 1 for x in rows]
    assert_padded(batch["x"], rows)
    torch.testing.assert_close(
        batch | {"x": 0}, collate(random_graphs(*SIZES), raw) | {"x": 0}, rtol=0, atol=0
    )
    with pytest.raises(ValueError, match=r"graph 0: node_feat.*whole number.*float_features="):
        collate(graphs, raw)


@pytest.mark.parametrize("raw", [False, True])
def test_fields_follow_their_graphs_when_one_is_left_out(raw):
    graphs = graphs_with(
        node_feat=lambda n: torch.randn(n, 2),
        pos=lambda n: torch.randn(n, 3, dtype=torch.float64),
        charge=lambda n: list(range(n)),
        smiles=lambda n: "C" * n,
    )[::-1]
    with pytest.warns(UserWarning, match="graph 0"):
        batch = collate(graphs, raw, 5, keep=["pos", "charge", "smiles"], float_features="raw")
    assert_padded(batch["x"], [graph["node_feat"] for graph in graphs[1:]])
    assert_padded(batch["pos"], [graph["pos"] for graph in graphs[1:]])
    assert_padded(batch["charge"], [torch.arange(1), torch.arange(5)])
    assert batch["smiles"] == ("C", "CCCCC")


@pytest.mark.parametrize("raw", [False, True])
def test_transformers_collator_keeps_fields(raw):
    graphs = graphs_with(pos=lambda n: torch.randn(n, 3))
    items = graphs if raw else list(map(hf.preprocess_item, graphs))
    batch = hf.GraphormerDataCollator(20, raw, keep=["pos"])(items)
    assert_padded(batch["pos"], [graph["pos"] for graph in graphs])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"pos": None}, "pos is missing"),
        ({"pos": torch.zeros(8, 3)}, r"pos has shape \[8, 3\], not a row for each of its 9"),
        ({"pos": torch.zeros(9, 2)}, r"pos has rows of shape \[2\]"),
        ({"pos": torch.zeros(9, 3).double()}, "pos has rows .* in torch.float64"),
        ({"node_feat": torch.zeros(8, 3)}, "x has 8 rows, but num_nodes is 9"),
    ],
)
def test_a_bad_field_is_named(change, message):
    graphs = graphs_with(pos=lambda n: torch.randn(n, 3))
    graphs[2] |= change
    with pytest.raises(ValueError, match=f"graph 2: {message}"):
        collate(graphs, True, keep=["pos"], float_features="raw")


def test_a_batch_read_by_attribute():
    graphs = graphs_with(y=lambda n: [float(n)])
    plain, batch = collate(graphs, True), collate(graphs, True, attributes=True)
    assert type(plain) is dict
    batch = pickle.loads(pickle.dumps(batch))
    torch.testing.assert_close({name: getattr(batch, name) for name in plain}, plain)
    assert not hasattr(batch, "pos")
    batch.y = batch.y * 2
    assert batch["y"].tolist() == [10, 2, 18]
    assert batch.to("meta").edge_input.is_meta


def run_snippets(heading, **names):
    text = (ROOT / "docs/collators.md").read_text(encoding="utf-8")
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        exec(code, names)
    return names


def test_the_docs_snippet_for_a_capacity():
    graphs = random_graphs(3, 5, 9, 2)
    found = run_snippets("For an accelerated model on a GPU", graphs=graphs, config=tiny_config())
    assert found["static"]["in_degree"].count_nonzero(1).tolist() == [9, 2]


def test_the_docs_snippets_for_the_hosts():
    graphs = golden_graphs()
    assert run_snippets("transformers", graphs=graphs)["batch"]["input_edges"].shape[3] == 5
    arrays = {"adjacency": adjacency_of(graphs[-1]), "attn_edge_type": graphs[-1]["attn_edge_type"]}
    found = run_snippets("microsoft/Graphormer", items=graphs, **arrays)
    torch.testing.assert_close(found["batch"], found["same_but_faster"])
    np.testing.assert_array_equal(found["edge_input"], graphs[-1]["edge_input"])


def test_the_docs_snippet_for_pairs_of_atom_types():
    graphs = graphs_with(pos=lambda n: torch.randn(n, 3))
    types = run_snippets("Forks", items=graphs)["batch"]["node_type_edge"]
    atoms = graphs[0]["node_feat"][:, 0]
    assert types[0, 1, 3].tolist() == [atoms[1] + 3, atoms[3] + 515]
    assert types[0, 1, 7].tolist() == [1, 513]


@pytest.mark.parametrize("legacy", [False, True])
def test_the_docs_tell_the_path_rules_apart(legacy):
    fork = SimpleNamespace(
        floyd_warshall=functools.partial(algos.floyd_warshall, legacy=legacy),
        gen_edge_input=functools.partial(algos.gen_edge_input, legacy=legacy),
    )
    assert run_snippets("Which path rule a fork has", algos=fork)["legacy"] is legacy
