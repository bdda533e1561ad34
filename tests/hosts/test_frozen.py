"""A frozen copy of transformers' Graphormer against the model as transformers runs it."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import graphormer_fast as gf
from graphormer_fast._native import C
from graphormer_fast.compat.hf import GraphormerDataCollator
from helpers import assert_close, random_graphs, tiny_model, transformers_peer

BATCH = GraphormerDataCollator(6, True)([g | {"y": [0]} for g in random_graphs(12, 1, 30, 7)])


@pytest.fixture(scope="module")
def hosts():
    """As it is, and accelerated."""
    torch.manual_seed(0)
    model = tiny_model(num_attention_heads=8, attention_dropout=0.2)
    original = transformers_peer().model(model.config, model.state_dict())
    return original.eval(), gf.accelerate(copy.deepcopy(original)).train()


def logits(model):
    return model(**BATCH).logits


@pytest.mark.parametrize("precision, error", [("fp32", 1e-5), ("bf16", 2e-2), ("int8", 6e-2)])
def test_each_precision_runs_packed_and_pickles(hosts, monkeypatch, precision, error):
    original, fast = hosts
    packed, pack = [], C.FrozenLayer
    monkeypatch.setattr(C, "FrozenLayer", lambda fields: packed.append(1) or pack(fields))
    frozen = gf.freeze(fast, precision)
    with torch.inference_mode():
        found = logits(frozen)
    assert_close(found, logits(original), error)
    assert torch.equal(logits(frozen), found) and len(packed) == 2
    assert torch.equal(logits(pickle.loads(pickle.dumps(frozen))), found)
    assert f"frozen to {precision}, " in gf.explain(frozen)
    assert fast.training and "frozen" not in gf.explain(fast)


@pytest.mark.filterwarnings("ignore:.*slower")
@torch.no_grad()
def test_later_edits_take_effect(hosts):
    original, frozen = copy.deepcopy(hosts[0]), gf.freeze(hosts[1])
    logits(frozen)
    for model in (original, frozen):
        first, second = model.encoder.graph_encoder.layers
        first.fc1.weight.mul_(2)
        second.fc2.register_forward_hook(lambda module, inputs, out: -out)
    assert_close(logits(frozen), logits(original))


def through_data(model, weights):
    for mine, theirs in zip(model.parameters(), weights, strict=True):
        mine.data.copy_(theirs)


def through_numpy(model, weights):
    for mine, theirs in zip(model.parameters(), weights, strict=True):
        mine.detach().numpy()[...] = theirs.numpy()


def by_assignment(model, weights):
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)), assign=True)


def from_a_vector(model, weights):
    vector_to_parameters(parameters_to_vector(weights), model.parameters())


@pytest.mark.parametrize("swap", [through_data, through_numpy, by_assignment, from_a_vector])
@pytest.mark.parametrize("prepare", [gf.freeze, lambda model: copy.deepcopy(model).eval()])
@torch.no_grad()
def test_swapped_weights_take_effect(hosts, swap, prepare):
    original, frozen = copy.deepcopy(hosts[0]), prepare(hosts[1])
    for _ in range(2):
        logits(frozen)
        weights = [x + 0.1 * torch.randn_like(x) for x in original.parameters()]
        through_data(original, weights)
        swap(frozen, weights)
        assert_close(logits(frozen), logits(original))


def test_training_is_refused(hosts):
    with pytest.raises(TypeError, match=r"gf\.accelerate has found no layer"):
        gf.freeze(hosts[0])
    with pytest.raises(RuntimeError, match="has no dropout"):
        logits(gf.freeze(hosts[1]).train())
    frozen = gf.freeze(hosts[1])
    frozen.encoder.graph_encoder.layers[1].requires_grad_()
    with pytest.raises(RuntimeError, match="has no gradients"):
        logits(frozen)
