"""What users wrote against a release, or saved with it. Each release made its own files."""

import importlib
import inspect
import json
import operator
import pickle
import re

import pytest
import torch
from small_forks import EXAMPLE, tier

import graphormer_fast as gf
from graphormer_fast.cli import main
from helpers import ROOT, assert_close, transformers_peer

SAVED = ROOT / "tests" / "saved" / "455d3b2"
EXPECTED = json.loads((SAVED / "expected.json").read_bytes())
INTERFACE = json.loads((SAVED.parent / "6f32575" / "interface.json").read_bytes())
GRAPHS, LOGITS = EXPECTED["graphs"], torch.tensor(EXPECTED["logits"])
LATEST = SAVED.parent / "6f32575"
LATEST_EXPECTED = json.loads((LATEST / "expected.json").read_bytes())
# CHANGELOG.md has their upgrade steps.
CHANGED_DEFAULTS = {"directed_degrees": "None"}


def load_latest(name):
    return torch.load(LATEST / f"{name}.pt", weights_only=False)


def unpickle(name):
    return pickle.loads((SAVED / f"{name}.pickle").read_bytes())


def test_a_pickled_model_batch_and_config(tmp_path):
    model, batch = torch.load(SAVED / "model.pt", weights_only=False), unpickle("batch")
    config = unpickle("config")
    assert config == model.config == gf.Graphormer(config).config
    assert_close(model(batch.to("cpu")), LOGITS)
    assert_close(model(gf.collate(GRAPHS, config)), LOGITS)
    assert batch.y.flatten().tolist() == [0, 1, 2, 3]
    model.train()(batch).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    model.save_pretrained(tmp_path)
    assert_close(gf.Graphormer.from_pretrained(tmp_path)(batch), LOGITS)


def test_a_pickled_accelerated_host_and_its_collator():
    transformers_peer()
    model = torch.load(SAVED / "accelerated.pt", weights_only=False)
    batch = unpickle("loading")["collator"](GRAPHS)
    expected = torch.tensor(EXPECTED["accelerated_logits"])
    assert_close(model(**batch).logits, expected)
    gf.restore(model)
    assert not any(type(m).__module__.startswith("graphormer_fast") for m in model.modules())
    assert_close(model(**batch).logits, expected)


def test_pickled_models_batches_and_capacities():
    saved, expected = load_latest("model"), torch.tensor(LATEST_EXPECTED["logits"])
    model, graphs = saved["model"], LATEST_EXPECTED["graphs"]
    assert_close(
        model(gf.collate(graphs, saved["config"], capacity=saved["capacity"]))[:3], expected
    )
    assert_close(model(saved["spare_batch"])[:2], expected[:2])
    for name, error in {"model": 1e-5, "fp32": 1e-5, "bf16": 2e-2, "int8": 6e-2}.items():
        assert_close(saved[name](saved["batch"]), expected, error)


@pytest.mark.parametrize(
    "name, route, error",
    [("accelerated", 'backend="reference"', 1e-5), ("frozen_host", "frozen to bf16", 2e-2)],
)
def test_pickled_hosts_keep_their_options(name, route, error):
    transformers_peer()
    model, loading = load_latest(name), load_latest("host_batch")
    assert "2 of 2 layers replaced, tier 1" in gf.explain(model) and route in gf.explain(model)
    for batch in (loading["batch"], loading["collator"](LATEST_EXPECTED["graphs"])):
        assert_close(model(**batch).logits, torch.tensor(LATEST_EXPECTED[name]), error)
    assert route in gf.explain(pickle.loads(pickle.dumps(model)))


@pytest.mark.filterwarnings("error:.*gf.explain")
def test_pickled_hosts_that_were_given_an_example():
    fork, inline = load_latest("fork"), load_latest("inline")
    assert_close(fork(EXAMPLE), torch.tensor(LATEST_EXPECTED["fork"]))
    found = inline(atoms=EXAMPLE["atoms"], hops=EXAMPLE["hops"])
    assert_close(found, torch.tensor(LATEST_EXPECTED["inline"]))
    assert tier(fork) == tier(inline) == 1


def test_a_pickled_sampler():
    assert list(unpickle("loading")["sampler"]) == EXPECTED["batches"]


def test_a_benchmark_report(capsys):
    assert main(["bench", "--compare", *[str(SAVED / "bench.json")] * 2]) == 0
    assert "forward+backward" in capsys.readouterr().out


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_every_old_call_still_binds(name):
    module, path = name.split(":")
    function = operator.attrgetter(path)(importlib.import_module(module))
    now = dict(inspect.signature(function).parameters)
    positional = [p.name for p in now.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    for position, (argument, kind, default) in enumerate(INTERFACE["signatures"][name]):
        parameter = now.pop(argument)
        if kind == "POSITIONAL_OR_KEYWORD":
            assert positional[position] == argument
        else:
            assert parameter.kind.name in (kind, "POSITIONAL_OR_KEYWORD")
        changed = CHANGED_DEFAULTS.get(argument, default)
        assert changed in (None, repr(parameter.default)), argument
    for added in now.values():
        assert added.default is not added.empty or added.kind.name.startswith("VAR_"), added


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_every_old_flag_is_still_there(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(INTERFACE["flags"][command]) <= set(
        re.findall(r"--[a-z-]+", capsys.readouterr().out)
    )
