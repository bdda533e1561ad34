"""Runs the Python snippets of the docs."""

import copy
import re

import numpy as np
import pytest

import graphormer_fast as gf
from graphormer_fast.compat import hf
from helpers import (
    ROOT,
    adjacency_of,
    as_fairseq_encoder,
    assert_close,
    golden_graphs,
    tiny_model,
    transformers_peer,
)


def run_snippets(page, heading="", **names):
    text = (ROOT / page).read_text(encoding="utf-8")
    if heading:
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_introductions(page):
    pytest.importorskip("rdkit")
    assert run_snippets(page)["logits"].shape == (3, 1)


def test_transformers():
    ours, graphs = tiny_model(), golden_graphs()
    original = transformers_peer().model(ours.config, ours.state_dict())
    found = run_snippets(
        "docs/hosts.md", "transformers", model=copy.deepcopy(original), graphs=graphs
    )
    expected = original(**hf.GraphormerDataCollator(on_the_fly_processing=True)(graphs))
    assert_close(found["outputs"].logits, expected.logits)


@pytest.mark.parametrize(
    "heading, dialect",
    [("microsoft/Graphormer", "fairseq"), ("graphormer-pretrained", "fairseq-legacy")],
)
def test_the_fairseq_hosts(heading, dialect):
    ours, graphs = tiny_model(dialect=dialect), golden_graphs()
    model = as_fairseq_encoder(transformers_peer().model(ours.config, ours.state_dict()))
    arrays = {"adjacency": adjacency_of(graphs[-1]), "attn_edge_type": graphs[-1]["attn_edge_type"]}
    found = run_snippets("docs/hosts.md", heading, model=model, items=graphs, **arrays)
    batch = gf.collate(graphs, ours.config)
    assert_close(found["outputs"][1], ours.encode(batch)[batch.vnode_tokens])
    if dialect == "fairseq":
        np.testing.assert_array_equal(found["edge_input"], graphs[-1]["edge_input"])
