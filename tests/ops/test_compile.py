"""torch.compile, torch.export and torch.func, whose limits differ most between torch's versions."""

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.ops import chooser, first_use
from helpers import assert_close, assert_gradients_close, random_graphs, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:attention runs in plain PyTorch")


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def problem(*sizes, **options):
    model = tiny_model(**options)
    graphs = [graph | {"y": [1.0, 0.0, 1.0]} for graph in random_graphs(*sizes)]
    return model, gf.collate(graphs, model.config)


def step(model, forward, batch):
    torch.manual_seed(1)
    loss = forward(batch, labels=batch.y)["loss"]
    names, parameters = zip(*model.named_parameters(), strict=True)
    return {"loss": loss} | dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_training_step_for_changing_batches(fullgraph):
    options = {"attention_dropout": 0.2, "target_mean": [1, 2, 3], "target_std": [4, 5, 6]}
    model, first = problem(5, 3, **options)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    for batch in [first, problem(4, 9, 2)[1]][: 1 + fullgraph]:
        assert_gradients_close(step(model, compiled, batch), step(model, model, batch))


def test_compiled_inference_under_autocast():
    model, batch = problem(5, 3)
    compiled = torch.compile(model.eval(), backend="aot_eager", fullgraph=True)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(batch), model(batch))


@pytest.mark.filterwarnings("ignore:.*slower route")
@pytest.mark.parametrize("backend", ["auto", "padded"])
def test_a_pair_bias_and_a_hooked_attention_compile(backend):
    model, batch = problem(5, 3)
    model.backend, bias = backend, torch.randn(len(batch.relation_ids), 4)
    model.encoder.graph_encoder.layers[0].self_attn.register_forward_hook(lambda m, x, out: out / 2)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(batch, pair_bias=bias), model(batch, pair_bias=bias))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, batch = problem(5, 3)
    exported = torch.export.export(model.eval(), (batch,), strict=strict)
    assert "graphormer_fast" in exported.graph_module.code
    assert_close(exported.module()(batch), model(batch))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_triton_route_traces_whole(monkeypatch, autocast):
    pytest.importorskip("triton", "3.4")
    monkeypatch.setitem(chooser.AUTO_BACKENDS, "cpu", "triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(first_use, "verdict", lambda *trial: "")
    (model, batch), graphs = problem(5, 3, dropout=0.1), []

    def record_only(graph, inputs):
        graphs.append(graph.code)
        return lambda *_: [None]

    with torch.autocast("cpu", enabled=autocast):
        torch.compile(model, backend=record_only, fullgraph=True, dynamic=autocast)(batch)
    for name in ("embedding", "table", "layers"):
        assert f"graphormer_fast.{name}" in graphs[0]


def test_func_grad_with_respect_to_the_parameters():
    model, batch = problem(5, 3)

    def loss(parameters):
        return torch.func.functional_call(model, parameters, (batch,), {"labels": batch.y})["loss"]

    expected = step(model, model, batch)
    del expected["loss"]
    assert_gradients_close(torch.func.grad(loss)(dict(model.named_parameters())), expected)


def test_forward_mode_vmap_and_a_differentiable_backward_pass():
    model, batch = problem(5, 3)
    x = torch.randn(batch.num_nodes, 32, requires_grad=True)

    def energy(perturb):
        return model(batch, perturb).square().sum()

    (force,) = torch.autograd.grad(energy(x), x)
    assert_close(torch.autograd.grad(energy(x), x, create_graph=True)[0], force)
    assert_close(torch.func.jvp(energy, (x,), (force,))[1], force.square().sum())
    assert_close(torch.func.vmap(energy)(torch.stack([-x, x]))[1], energy(x))
