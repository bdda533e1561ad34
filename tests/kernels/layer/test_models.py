"""Whole models on the GPU's route: on the GPU if there is one, and else in the interpreter."""

import copy
import functools

import pytest
import torch
from torch import nn

import graphormer_fast as gf
from graphormer_fast.ops import chooser, first_use
from graphormer_fast.ops.encodings import triton as encodings
from graphormer_fast.ops.layer import definition, stack, steps
from graphormer_fast.reference.dropout import drop_rows
from helpers import assert_close, assert_gradients_close, random_graphs, tiny_model
from launch_counter import count_launches

pytest.importorskip("triton")

from graphormer_fast.kernels.encodings import row_sums

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_interpreter = pytest.mark.skipif(DEVICE == "cuda", reason="counts in the interpreter")
DROPOUT = {"dropout": 0.2, "attention_dropout": 0.1, "activation_dropout": 0.3}


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter takes milliseconds for each, and there is one for every few table rows."""
    if DEVICE == "cpu":
        monkeypatch.setattr(row_sums, "_OWNED", 1024)


@pytest.fixture(autouse=True)
def seeds_as_on_cuda(monkeypatch):
    """There, unlike on a CPU, one large draw gives other numbers than several small ones."""
    draw = stack.draw_seed
    monkeypatch.setattr(stack, "draw_seed", lambda device, *shape: draw(device, *shape) + shape[0])


def problem(**overrides):
    model = tiny_model(num_attention_heads=2, multi_hop_max_dist=2, **overrides).to(DEVICE)
    model.backend = "triton"
    return model, gf.collate(random_graphs(6, 1), model.config).to(DEVICE)


def plain_twin(model, dtype=torch.float64):
    twin = copy.deepcopy(model).to(dtype)
    twin.backend = "reference"
    # torch's own dropout draws another mask for each dtype on a GPU.
    for one in (model, twin):
        one.encoder.graph_encoder.dropout_module.p = 0.0
    return twin


def step(model, batch, autocast=None, method="forward"):
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(DEVICE, autocast, autocast is not None):
        out = getattr(model, method)(batch)
    out.double().sin().sum().backward()
    return out.detach()


def assert_like_fp64(model, batch, method="forward"):
    twin = plain_twin(model)
    assert_close(step(model, batch, method=method), step(twin, batch, method=method))
    assert_gradients_close(dict(model.named_parameters()), dict(twin.named_parameters()))


@pytest.mark.usefixtures("poisoned_buffers")
@pytest.mark.parametrize(
    "method, overrides",
    [
        ("forward", DROPOUT),
        ("forward", DROPOUT | {"pre_layernorm": True, "activation_fn": "gelu_new"}),
        ("encode", {"bias": False, "activation_fn": "silu", "edge_type": "single_hop"}),
        ("encode", {"pre_layernorm": True, "activation_fn": "relu", "spatial_pos_max": 2}),
        ("forward", {"num_trans_layers_to_freeze": 1, "activation_dropout": 0.3}),
    ],
)
def test_both_passes(method, overrides):
    model, batch = problem(**overrides)
    assert "step by step" not in gf.explain(model)
    assert_like_fp64(model, batch, method)
    with torch.no_grad():
        assert_close(model.eval()(batch), plain_twin(model)(batch))


@pytest.mark.parametrize(
    "dtype, autocast, pre",
    [
        (torch.float32, torch.bfloat16, False),
        (torch.float32, torch.float16, True),
        (torch.bfloat16, None, True),
        (torch.float16, torch.float16, False),
    ],
)
def test_half_precision_errs_no_more_than_plain_pytorch(dtype, autocast, pre):
    model, batch = problem(**DROPOUT, pre_layernorm=pre)
    model.to(dtype)

    def results(model, autocast):
        out = step(model, batch, autocast, "encode")
        gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
        return out, torch.cat(gradients)

    exact, plain = results(plain_twin(model), None), results(plain_twin(model, dtype), autocast)
    for truth, theirs, ours in zip(exact, plain, results(model, autocast), strict=True):
        # CUDA's autocast normalises in fp32, unlike the CPU's.
        assert ours.dtype == theirs.dtype or (autocast and ours.dtype == torch.float32)
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm()


@pytest.mark.filterwarnings("ignore:.*slower route")
def test_edited_parts_are_called_and_unlike_layers_run_apart():
    model, batch = problem(**DROPOUT, num_hidden_layers=3)
    encoder = model.encoder.graph_encoder
    encoder.layers[0].final_layer_norm.eps = 0.1
    encoder.layers[1].pre_layernorm = True
    assert_like_fp64(model, batch)
    for part in (
        encoder.layers[1].fc1,
        encoder.graph_node_feature.in_degree_encoder,
        encoder.graph_attn_bias.edge_encoder,
    ):
        part.register_forward_hook(lambda module, inputs, out: out / 2)
    assert_like_fp64(model, batch)
    routes = gf.explain(model)
    assert routes.count("has a hook") == 3, routes


@pytest.mark.parametrize(
    "name, value",
    [
        ("fc1.bias", torch.ones(1, device=DEVICE)),
        ("self_attn.k_proj.bias", None),
        ("fc2.bias", torch.ones(64, device=DEVICE)[::2]),
    ],
)
def test_parameters_that_the_kernels_cannot_read_go_step_by_step(name, value):
    model, batch = problem(num_hidden_layers=1)
    owner, _, field = name.rpartition(".")
    value = None if value is None else nn.Parameter(value)
    setattr(model.encoder.graph_encoder.layers[0].get_submodule(owner), field, value)
    assert "step by step" in gf.explain(model)
    with torch.no_grad():
        assert_close(model(batch), plain_twin(model)(batch))


def test_small_groups_large_batches_and_repeats_change_nothing(monkeypatch):
    model, batch = problem(**DROPOUT)
    out = step(model, batch)
    expected = {name: x.grad for name, x in model.named_parameters()}
    assert torch.equal(step(model, batch), out)
    assert all(torch.equal(x.grad, expected[name]) for name, x in model.named_parameters())
    monkeypatch.setattr(definition, "_max_group_size", lambda layers: 1)
    monkeypatch.setattr(encodings, "MAX_LOOKUPS", 1)
    assert_close(step(model, batch), out)
    assert_gradients_close(dict(model.named_parameters()), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_redraws_the_same_masks(reentrant):
    model, batch = problem(**DROPOUT, num_hidden_layers=1)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_like_fp64(model, batch, "encode")


def test_a_hooked_encoding_keeps_the_models_backend():
    model, batch = problem(num_hidden_layers=1)
    model.backend, seen = "reference", []
    model.encoder.graph_encoder.graph_attn_bias.register_forward_pre_hook(
        lambda module, given, options: seen.append(options), with_kwargs=True
    )
    model(batch)
    assert seen == [{"backend": "reference"}]


@pytest.mark.parametrize("backend", ["triton", "padded", "reference"])
@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_each_route_drops_at_the_rate(backend, activation):
    x, seed = torch.full((64, 128), 9.0, device=DEVICE), torch.tensor(5, device=DEVICE)
    out = steps.activate(x, activation, 0.25, seed, backend)
    assert out.unique().tolist() == pytest.approx([0, 12])
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(out == 0, drop_rows(x, seed, 0.25) == 0) == (backend != "padded")


def test_a_cuda_graph_refuses_layerdrop(monkeypatch):
    model, batch = problem(layerdrop=0.5)
    monkeypatch.setattr("graphormer_fast.model.is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="layerdrop"):
        model(batch)


@pytest.mark.parametrize("backend", ["auto", "triton", "padded"])
def test_the_default_device_does_not_matter(backend):
    model, _ = problem(**DROPOUT, num_hidden_layers=1, target_mean=[1] * 3, target_std=[2] * 3)
    model.backend, graphs, results = backend, random_graphs(3, 2), []
    for default in ("meta", "cpu"):
        with torch.device(default):
            results.append(step(model, gf.collate(graphs, model.config).to(DEVICE)))
    assert torch.equal(*results)


def test_second_derivatives():
    model, batch = problem(**DROPOUT, num_hidden_layers=1)
    twin = plain_twin(model)
    for one in (model, twin):
        torch.manual_seed(1)
        perturb = next(one.parameters()).new_zeros(batch.num_nodes, 32).requires_grad_()
        (force,) = torch.autograd.grad(one(batch, perturb).sum(), perturb, create_graph=True)
        force.square().sum().backward()
    found, expected = (
        torch.cat([x.grad.flatten() for x in one.encoder.graph_encoder.parameters()])
        for one in (model, twin)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("dynamic, autocast", [(False, None), (True, torch.bfloat16)])
def test_compiled_in_one_graph(monkeypatch, dynamic, autocast):
    model, batch = problem(**DROPOUT, pre_layernorm=dynamic, num_hidden_layers=2 - dynamic)
    model.encoder.graph_encoder.dropout_module.p = 0.0
    out = step(model, batch, autocast, "encode")
    expected = {name: x.grad for name, x in model.named_parameters()}
    tried = []
    monkeypatch.setitem(chooser.AUTO_BACKENDS, "cpu", "triton")
    monkeypatch.setattr(first_use, "verdict", lambda *trial: tried.append(trial) or "")
    model.backend = "auto"
    model.encode = torch.compile(model.encode, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_close(step(model, batch, autocast, "encode"), out)
    assert_gradients_close(dict(model.named_parameters()), expected)
    assert len(set(tried)) == 3


@needs_interpreter
@pytest.mark.parametrize("pre, autocast", [(False, None), (True, torch.bfloat16)])
def test_a_layer_is_four_kernels_of_ours_in_each_pass_and_no_cast(pre, autocast):
    counts = []
    for layers in (2, 3):
        model, batch = problem(**DROPOUT, pre_layernorm=pre, num_hidden_layers=layers)
        counts.append(count_launches(functools.partial(step, model, batch, autocast)))
    each = {"attention": 1, "add_norm": 2, "activate": 1}
    ours = {f"triton {name}_{way}": each[name] for name in each for way in ("forward", "backward")}
    assert counts[1].launches - counts[0].launches == ours | {"addmm": 1, "mm": 11, "sum": 2}
    assert not counts[1].waits


@needs_interpreter
def test_the_count_sees_every_kind_of_wait():
    x = torch.arange(4.0)
    waiting = [
        lambda: x.tolist(),
        lambda: x.cpu(),
        x.nonzero,
        x.unique,
        x[0].item,
        lambda: x[x > 1],
    ]
    waiting += [lambda: x + x.new_tensor([1.0]), lambda: torch.tensor([1.0]).to(x.device)]
    assert [count_launches(call).waits.total() for call in waiting] == [1] * 8
    sent = count_launches(lambda: x + (torch.tensor([1]) * 2).to(x.device, non_blocking=True))
    assert sent.launches == {"copy to the device": 1, "add": 1} and not sent.waits
