"""The public attention entries: their rules, dropout, and errors."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import graphormer_fast as gf
from graphormer_fast.ops import chooser
from graphormer_fast.selfcheck import FACTORS, FP32_NOISE, error_ratios, random_problem
from helpers import assert_close, path_graph, random_graphs, tiny_config

BATCH = gf.collate(random_graphs(5, 12), tiny_config())


def operands(batch=BATCH, heads=4, dim=6):
    return *torch.randn(3, batch.num_tokens, heads, dim), torch.randn(batch.num_relations, heads)


@pytest.mark.parametrize("backend", ["auto", "cpu", "padded", "reference"])
@pytest.mark.parametrize("scale", [None, 0.3])
def test_equals_sdpa(backend, scale):
    batch = gf.collate(random_graphs(11), tiny_config())
    *qkv, table = operands(batch)
    bias = table[batch.relation_ids.long().view(12, 12)].permute(2, 0, 1)
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in qkv), bias, scale=scale)
    assert_close(gf.attention(*qkv, table, batch, 0, scale, backend), expected.transpose(0, 1))


@pytest.mark.parametrize("backend", ["cpu", "triton", "padded", "reference"])
@pytest.mark.parametrize("biased", [False, True])
def test_factors_follow_their_formula_to_second_derivatives(backend, biased):
    if backend == "triton":
        pytest.importorskip("triton")
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    batch = gf.collate(random_graphs(6), tiny_config()).to(device)
    given = [*operands(batch, 2), *torch.randn(2, batch.num_relations, 2), torch.randn(49, 2)]
    given[3][batch.relation_ids[9].item()] = float("-inf")

    def ours(q, k, v, table, a, c, pair_bias=None):
        options = {"pair_bias": pair_bias, "score_factor": a, "weight_factor": c}
        return gf.attention(q, k, v, table, batch, 0.0, 0.3, backend, **options)

    def formula(q, k, v, table, a, c, pair_bias=None):
        r = batch.relation_ids.long().view(7, 7)
        scores = 0.3 * torch.einsum("ihd,jhd->ijh", q, k) * a[r] + table[r]
        scores = scores + pair_bias.view(7, 7, 2) if biased else scores
        return torch.einsum("ijh,jhd->ihd", scores.softmax(1) * c[r], v)

    results = []
    for function, dtype in ((ours, torch.float32), (formula, torch.float64)):
        inputs = [x.to(device, dtype, copy=True).requires_grad_() for x in given[: 6 + biased]]
        out = function(*inputs)
        first = torch.autograd.grad(out.sin().sum(), inputs, retain_graph=True)
        again = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in again), inputs)
        results.append([out, *first, *second])
    for found, exact in zip(*results, strict=True):
        assert_close(found, exact)


@pytest.mark.parametrize("backend", ["cpu", "triton", "padded"])
def test_factors_under_a_capacity(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    graphs, config = random_graphs(3, 9, 5), tiny_config()
    batch = gf.collate(graphs[:1], config, capacity=gf.Capacity.fit(graphs, config, 2)).to(device)
    inputs = [x.to(device) for x in operands(batch, 2)]
    options = {name: torch.randn_like(inputs[3]) for name in FACTORS}
    found, expected = (
        gf.attention(*inputs, batch, backend=name, **options) for name in (backend, "reference")
    )
    assert_close(found, expected)


@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda x: x[:, :1], ValueError, r"must be \[relations, heads\]"),
        (lambda x: 2.0, TypeError, "must be a floating-point tensor, not float"),
        (lambda x: x.to("meta"), ValueError, "is on meta"),
    ],
)
def test_wrong_factors(name, change, error, message):
    inputs = operands()
    with pytest.raises(error, match=f"{name} {message}"):
        gf.attention(*inputs, BATCH, **{name: change(inputs[3])})


def kept_pairs(p):
    """With uniform weights and one-hot values, the output is the mask."""
    batch = gf.collate([path_graph(127)] * 2, tiny_config())
    v = torch.eye(128).repeat(2, 1)[:, None].expand(-1, 8, -1)
    return gf.attention(0 * v, v, v, torch.zeros(batch.num_relations, 8), batch, p) * 128


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_the_drop_rate_and_the_masks_independence(p):
    factors = kept_pairs(p)
    torch.testing.assert_close(factors[factors > 0].unique(), torch.tensor([1 / (1 - p)]))
    dropped = ((factors == 0).double() - p) / (p * (1 - p)) ** 0.5
    limit = 4.5 / dropped.numel() ** 0.5
    assert dropped.mean().abs() < limit
    next_call = ((kept_pairs(p) == 0).double() - p) / (p * (1 - p)) ** 0.5
    for other in (next_call, dropped.roll(128, 0), *(dropped.roll(1, axis) for axis in range(3))):
        assert (dropped * other).mean().abs() < limit


def test_dropout_follows_torchs_seed():
    runs = [(torch.manual_seed(seed), kept_pairs(0.5))[1] for seed in (1, 1, 2)]
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    assert not kept_pairs(1.0).any()


@pytest.mark.parametrize(
    "index, change, error, message",
    [
        (0, lambda q: q[:, :2], ValueError, "must all be"),
        (1, lambda k: k[1:], ValueError, "must all be"),
        (2, lambda v: v.bfloat16(), TypeError, "one dtype"),
        (2, lambda v: v.long(), TypeError, "floating-point"),
        (3, lambda table: table[1:], ValueError, "table must be"),
        (3, lambda table: table[:, 1:], ValueError, "table must be"),
        (3, lambda table: table.to("meta"), ValueError, "table is on meta"),
        (4, lambda batch: batch.to("meta"), ValueError, "the batch is on meta"),
        (4, lambda batch: gf.collate(random_graphs(5), tiny_config()), ValueError, "tokens"),
        (4, lambda batch: vars(batch), TypeError, "GraphBatch"),
    ],
)
def test_wrong_operands(index, change, error, message):
    arguments = [*operands(), BATCH]
    arguments[index] = change(arguments[index])
    with pytest.raises(error, match=message):
        gf.attention(*arguments)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "changes",
    [
        {"relation_ids": BATCH.relation_ids.int() + 1},
        {"relation_ids": BATCH.relation_ids.int() - 1},
        {"relation_ids": BATCH.relation_ids[1:]},
        {"sizes": torch.tensor([7, 12])},
        {"sizes": torch.tensor([-6, 25])},
    ],
)
def test_a_damaged_batch_is_never_read_out_of_bounds(backend, changes):
    with pytest.raises(ValueError, match=r"relation_ids|tokens"):
        gf.attention(*operands(), dataclasses.replace(BATCH, **changes), backend=backend)


def test_a_named_backend_never_falls_back(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="cannot take cpu tensors"):
        gf.attention(*operands(), BATCH, backend="triton")
    with pytest.raises(ValueError, match=r"cannot take torch\.float64"):
        gf.attention(*(x.double() for x in operands()), BATCH, backend="cpu")
    with pytest.raises(ValueError, match="unknown backend"):
        gf.attention(*operands(), BATCH, backend="fast")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("factors", [(), FACTORS[:1], FACTORS[1:]])
def test_padded_attention_against_fp64(dtype, factors):
    problem = random_problem([1, 0, 33, 7], 3, 10, dtype, factors=factors)
    ratios = error_ratios(problem, "padded", FP32_NOISE)
    assert all(ratio <= 1 for ratio in ratios.values()), ratios


def test_a_device_without_kernels_pads_and_never_waits(monkeypatch):
    """Tensors on "meta" have no values that the host could wait for."""
    monkeypatch.setattr(chooser, "_warned", set())
    inputs = [x.to("meta").requires_grad_() for x in operands()]
    with pytest.warns(UserWarning, match="on padded graphs.*meta"):
        out = gf.attention(*inputs, BATCH.to("meta"), 0.1)
    assert [x.shape for x in torch.autograd.grad(out.sum(), inputs)] == [x.shape for x in inputs]


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_dense_attentions_second_derivatives_with_padding(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    given, found = [*torch.randn(3, 2, 5, 2, 4), torch.randn(2, 5, 5, 2)], []
    for name, dtype in ((backend, torch.float32), ("reference", torch.float64)):
        inputs = [x.to(device, dtype, copy=True).requires_grad_() for x in given]
        out = gf.dense_attention(*inputs, [3, 5], backend=name)
        first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
        found.append(torch.autograd.grad(sum(x.square().sum() for x in first), inputs))
    for ours, exact in zip(*found, strict=True):
        assert_close(ours, exact)


def test_auto_warns_once_where_there_is_no_kernel(monkeypatch):
    monkeypatch.setattr(chooser, "_warned", set())
    with pytest.warns(UserWarning, match="plain PyTorch.*float64") as caught:
        for _ in range(2):
            gf.attention(*(x.double() for x in operands()), BATCH)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "backend, heads", [("cpu", 3), ("cpu", 16), ("triton", 2), ("padded", 2), ("reference", 3)]
)
def test_dense_attention_equals_sdpa_and_ignores_padding(backend, heads):
    if backend == "triton":
        pytest.importorskip("triton")
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    lengths = [5, 0, 37, 1]
    shapes = [(4, 37, heads, 6)] * 3 + [(4, 37, 37, heads)]
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    for x in inputs:
        x[0, 5:] = float("nan")
        x.requires_grad_()
    out = gf.dense_attention(*inputs, lengths, backend=backend)
    expected = torch.zeros_like(out)
    for g, n in enumerate(lengths):
        q, k, v = (x[g, :n].transpose(0, 1).double() for x in inputs[:3])
        bias = inputs[3][g, :n, :n].permute(2, 0, 1).double()
        expected[g, :n] = F.scaled_dot_product_attention(q, k, v, bias).transpose(0, 1)
    assert_close(out, expected)
    grad_out = torch.randn_like(out)
    found, exact = (torch.autograd.grad(y, inputs, grad_out) for y in (out, expected))
    for gradient, truth in zip(found, exact, strict=True):
        assert_close(gradient, truth)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_dense_attention_compiles_whole_and_once(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(gf.dense_attention, fullgraph=True, backend=counter)
    for lengths in (torch.tensor([6, 0, 3]), torch.tensor([6, 6, 6]), [2, 6, 1]):
        padding = torch.arange(6) >= torch.as_tensor(lengths)[:, None]
        inputs = [*torch.randn(3, 3, 6, 2, 4), torch.randn(3, 6, 6, 2)]
        inputs = [x.masked_fill(padding[:, :, None, None], float("nan")) for x in inputs]
        *inputs, scale = (x.to(device).requires_grad_() for x in (*inputs, torch.tensor(0.4)))
        results = []
        for function, name in ((compiled, backend), (gf.dense_attention, "reference")):
            torch.manual_seed(1)
            out = function(*inputs, lengths, 0.2, scale, name)
            results.append([out, *torch.autograd.grad(out.sin().sum(), [*inputs, scale])])
        for found, expected in zip(*results, strict=True):
            assert_close(found, expected)
        assert counter.frame_count == 1 + isinstance(lengths, list)
    with pytest.raises(ValueError, match="graph 1: length 7"):
        compiled(*inputs, torch.tensor([1, 7, 1]), 0.2, scale, backend)


@pytest.mark.parametrize(
    "bias, lengths, message",
    [((2, 4, 5, 5), [5, 5], "bias must be"), ((2, 5, 5, 4), [5, 6], "graph 1: length 6")],
)
def test_dense_attention_errors(bias, lengths, message):
    with pytest.raises(ValueError, match=message):
        gf.dense_attention(*torch.randn(3, 2, 5, 4, 8), torch.randn(bias), lengths)
