"""What users wrote against commit 455d3b2, or saved with it. That commit made the files."""

import importlib
import inspect
import json
import operator
import pickle
import re

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.cli import main
from helpers import ROOT, assert_close, transformers_peer

SAVED = ROOT / "tests" / "saved" / "455d3b2"
EXPECTED = json.loads((SAVED / "expected.json").read_bytes())
INTERFACE = json.loads((SAVED.parent / "6f32575" / "interface.json").read_bytes())
GRAPHS, LOGITS = EXPECTED["graphs"], torch.tensor(EXPECTED["logits"])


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
        assert default in (None, repr(parameter.default)), argument
    for added in now.values():
        assert added.default is not added.empty or added.kind.name.startswith("VAR_"), added


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_every_old_flag_is_still_there(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(INTERFACE["flags"][command]) <= set(
        re.findall(r"--[a-z-]+", capsys.readouterr().out)
    )
