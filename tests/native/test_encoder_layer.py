"""The one-call layer against fp64 in both passes, and when it must stand aside."""

import copy

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast._native import C
from graphormer_fast.ops.layer import steps
from helpers import assert_close, assert_gradients_close, random_graph, random_graphs, tiny_model

pytestmark = pytest.mark.usefixtures("poisoned_buffers")

BATCHES = {
    "one run": random_graphs(9),
    "many runs": random_graphs(*range(1, 38)),
    "uneven": random_graphs(3, 120, 5),
    "wide ids": [random_graph(140, seed, 8, types=500) for seed in range(4)],
}
RATES = {"dropout": 0.1, "attention_dropout": 0.2, "activation_dropout": 0.3}


@pytest.fixture
def calls(monkeypatch):
    """Takes the kernel on every instruction set, and lists its calls."""
    made, kernel = [], C.layer_forward
    monkeypatch.setattr(C, "linear_is_faster", lambda *widths: True)
    monkeypatch.setattr(C, "layer_forward", lambda **arguments: made.append(kernel(**arguments)))
    return made


def in_fp64(model):
    exact = copy.deepcopy(model).double()
    exact.backend = "reference"
    return exact


def trained_once(model, batch, method="encode", **options):
    """The result and the gradients, under the same masks every time."""
    model.zero_grad()
    torch.manual_seed(5)
    out = getattr(model, method)(batch, **options)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    (out * weights).mean().backward()
    return out, {name: x.grad for name, x in model.named_parameters()}


def training_model(**options):
    model = tiny_model(**RATES | options)
    model.encoder.graph_encoder.dropout_module.p = 0.0  # torch's masks depend on the dtype
    return model


@pytest.mark.parametrize("graphs", BATCHES)
@pytest.mark.parametrize(
    "options",
    [{"num_attention_heads": 16}, {"pre_layernorm": True, "bias": False, "spatial_pos_max": 3}],
)
def test_both_passes_against_fp64(calls, set_threads, graphs, options):
    model = training_model(**options)
    batch = gf.collate(BATCHES[graphs], model.config)
    assert (batch.relation_ids.dtype == torch.int32) == (graphs == "wide ids")
    model.train(graphs != "wide ids")  # the plain form's masks are slow
    expected, gradients = trained_once(in_fp64(model), batch)
    try:
        for isa in C.supported_isas():
            C.select_isa(isa)
            results = []
            for threads in (1, 3, 3):
                set_threads(threads)
                results.append(trained_once(model, batch))
                assert_close(results[-1][0], expected)
                assert_gradients_close(results[-1][1], gradients)
            with torch.no_grad():
                torch.manual_seed(5)
                assert_close(model.encode(batch), expected)
            assert torch.equal(results[0][0], results[1][0])
            for name, gradient in results[1][1].items():
                assert gradient is None or torch.equal(gradient, results[2][1][name]), name
    finally:
        C.select_isa("")
    assert len(calls) == 8 * len(C.supported_isas())


def test_predictions_with_a_pair_bias_and_frozen_parts(calls):
    model = training_model(ffn_embedding_dim=16)
    for name, parameter in model.named_parameters():
        frozen = ("q_proj.weight", "fc1.bias", "final_layer_norm.weight", "graph_node_feature")
        parameter.requires_grad_(not any(part in name for part in frozen))
    batch = gf.collate(BATCHES["many runs"][:30], model.config)
    bias = torch.randn(len(batch.relation_ids), 4, requires_grad=True)
    exact_bias = bias.detach().double().requires_grad_()
    out, found = trained_once(model, batch, "forward", pair_bias=bias)
    expected, gradients = trained_once(in_fp64(model), batch, "forward", pair_bias=exact_bias)
    assert calls
    assert_close(out, expected)
    assert_close(bias.grad, exact_bias.grad)
    assert_gradients_close(found, gradients)


def test_relu(isa, calls):
    model = training_model(activation_fn="relu")
    batch = gf.collate(BATCHES["one run"], model.config)
    (out, found), (expected, gradients) = (trained_once(x, batch) for x in (model, in_fp64(model)))
    assert len(calls) == 2
    assert_close(out, expected)
    assert_gradients_close(found, gradients)


@pytest.mark.parametrize("pre_layernorm", [False, True])
@pytest.mark.parametrize("rows", [[7], [9, 0, 9, 3], [*range(10)], [1] * 11, []])
def test_some_rows_alone(calls, pre_layernorm, rows):
    model = training_model(num_hidden_layers=1, pre_layernorm=pre_layernorm).train(len(rows) < 11)
    batch, results = gf.collate(BATCHES["one run"], model.config), []
    for own in (model, in_fp64(model)):
        encoder = own.encoder.graph_encoder
        x, table = encoder.embed(batch, None)
        torch.manual_seed(5)
        out = encoder.layers[0](
            x, table, batch, rows=torch.tensor(rows).long(), backend=own.backend
        )
        out.sin().mean(1).sum().backward()
        results.append((out, dict(encoder.named_parameters())))
    assert len(calls) == 1
    assert_close(results[0][0], results[1][0])
    assert_gradients_close(results[0][1], results[1][1])


@pytest.mark.parametrize("name", ["self_attn", "self_attn.k_proj", "fc2", "final_layer_norm"])
@pytest.mark.filterwarnings("ignore:.*takes a slower route")
@torch.no_grad()
def test_hooks_still_run(calls, name):
    model = tiny_model().eval()
    module = model.encoder.graph_encoder.layers[0].get_submodule(name)
    module.register_forward_hook(lambda module, inputs, out: 2 * out)
    batch = gf.collate(BATCHES["one run"], model.config)
    assert_close(model.encode(batch), in_fp64(model).encode(batch))
    assert len(calls) == 1


class RoundedLinear(torch.autograd.Function):
    """In fp64, but every matmul's operands are rounded to bf16 first."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        x, weight = ctx.operands = x.bfloat16().double(), weight.bfloat16().double()
        return x @ weight.T + bias

    @staticmethod
    def backward(ctx, grad_out):
        (x, weight), rounded = ctx.operands, grad_out.bfloat16().double()
        return rounded @ weight, rounded.T @ x, grad_out.sum(0)


@pytest.mark.parametrize("graphs", [BATCHES["uneven"], random_graphs(*range(1, 48))])
@pytest.mark.parametrize("private_sums", [True, False])
def test_bf16_matmuls_round_their_operands_and_nothing_else(
    isa, calls, monkeypatch, graphs, private_sums
):
    widths = {"embedding_dim": 48, "ffn_embedding_dim": 80 if private_sums else 5376}
    if not private_sums and isa != C.supported_isas()[0]:
        pytest.skip("slow, and it differs in no kernel")
    model = training_model(num_hidden_layers=1, activation_dropout=0.0, **widths)
    batch = gf.collate(graphs, model.config)
    encode = torch.autocast("cpu", torch.bfloat16)(model.encode)
    monkeypatch.setattr(model, "encode_in_bf16", encode, raising=False)
    out, found = trained_once(model, batch, "encode_in_bf16")
    assert len(calls) == 1 and out.dtype is torch.float32
    monkeypatch.setattr(steps, "linear", lambda weights, x, _: RoundedLinear.apply(x, *weights))
    expected, gradients = trained_once(in_fp64(model), batch)
    # A rounding that falls the other way is rare. Left out, the roundings would give 3e-3.
    assert_close(out, expected, 2e-4)
    assert_gradients_close(found, gradients, 1e-3)


@pytest.mark.parametrize(
    "faster, route",
    [({"fp32", "bf16"}, "matmuls in bf16"), ({"fp32"}, "matmuls in fp32"), ((), "step by step")],
)
def test_autocast_takes_the_fastest_matmuls(monkeypatch, faster, route):
    monkeypatch.setattr(C, "linear_is_faster", lambda i, o, format="fp32": format in faster)
    model = training_model()
    batch = gf.collate(BATCHES["one run"], model.config)
    with torch.autocast("cpu", torch.bfloat16):
        assert route in gf.explain(model)
        torch.manual_seed(5)
        out = model.encode(batch)
    expected, _ = trained_once(in_fp64(model), batch)
    assert_close(out, expected, 3e-2)
    assert ((out - expected).abs().max() < 1e-4) == ("fp32" in route)


@torch.no_grad()
def test_a_wrong_table_is_explained():
    model = tiny_model().eval()
    batch, encoder = gf.collate(BATCHES["one run"], model.config), model.encoder.graph_encoder
    x, table = encoder.embed(batch, None)
    with pytest.raises(ValueError, match=r"table must be \[relations, heads\]"):
        encoder.layers[0](x, table[:, :2], batch)
    with pytest.raises((ValueError, IndexError), match=r"rows\[1\] is 10|out of range"):
        encoder.layers[0](x, table, batch, rows=torch.tensor([0, 10]))
