"""Runs the Python snippets of the docs."""

import copy
import re

import pytest
from small_forks import EXAMPLE, Fork

import graphormer_fast as gf
from graphormer_fast.compat import hf
from helpers import (
    ROOT,
    as_fairseq_encoder,
    assert_close,
    golden_graphs,
    run_snippets,
    tiny_model,
    transformers_peer,
)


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


@pytest.mark.parametrize("dialect", ["fairseq", "fairseq-legacy"])
def test_the_fairseq_hosts(dialect):
    ours, graphs = tiny_model(dialect=dialect), golden_graphs()
    model = as_fairseq_encoder(transformers_peer().model(ours.config, ours.state_dict()))
    names = {"model": model, "items": graphs, "legacy": dialect != "fairseq"}
    found = run_snippets("docs/hosts.md", "microsoft/Graphormer", **names)
    batch = gf.collate(graphs, ours.config)
    assert_close(found["outputs"][1], ours.encode(batch)[batch.vnode_tokens])


def test_any_other_model(capsys):
    original = Fork().eval()
    found = run_snippets(
        "docs/hosts.md", "Any other model", model=copy.deepcopy(original), batch=EXAMPLE
    )
    assert "tier 1" in capsys.readouterr().out
    assert_close(found["model"](EXAMPLE), original(EXAMPLE))


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                names = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
                assert anchor in names, f"{page.name}: {path}#{anchor}"
