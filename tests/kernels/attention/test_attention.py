"""The Triton kernels against fp64: on the GPU if there is one, and else in the interpreter."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import graphormer_fast as gf
from graphormer_fast.layout import PairLayout
from graphormer_fast.ops.attention.op import ATTENTION, Attention
from graphormer_fast.selfcheck import FACTORS, FP32_NOISE, error_ratios, random_problem, step_ratios
from helpers import assert_close, assert_gradients_close, path_graph, random_graphs, tiny_model

pytest.importorskip("triton")

from graphormer_fast.kernels.attention import launch, table_gradient

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def problem_of(sizes, heads=1, dim=10, dtype=torch.float32, p=0.0, **options):
    return random_problem(sizes, heads, dim, dtype, DEVICE, p, **options)


def assert_exact(problem, always_allowed=0.0):
    ratios = error_ratios(problem, "triton", always_allowed)
    assert all(ratio <= 1 for ratio in ratios.values()), ratios
    return ratios


@pytest.mark.usefixtures("poisoned_buffers")
class TestAgainstFp64:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_both_sides_of_every_tile_edge(self, dtype):
        assert_exact(problem_of([1, 0, 31, 32, 33, 64, 65, 97], dtype=dtype))

    @pytest.mark.parametrize(
        "heads, dim", [(3, 1), (8, 10), (2, 16), (2, 24), (2, 32), (1, 33), (1, 128), (33, 4)]
    )
    def test_heads_and_dims(self, heads, dim):
        assert_exact(problem_of([7, 40] if heads < 8 else [7], heads, dim, p=0.1))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_dropout_in_half_precision(self, dtype):
        assert_exact(problem_of([9, 40, 70], 2, 24, dtype, p=0.3))

    @pytest.mark.parametrize(
        "factors, dtype",
        [(FACTORS, torch.float32), (FACTORS[:1], torch.bfloat16), (FACTORS[1:], torch.float16)],
    )
    def test_factors(self, monkeypatch, factors, dtype):
        monkeypatch.setattr(launch, "WINDOW_PAIRS", 1200)
        problem = problem_of([7, 40], 2, dtype=dtype, p=0.1, relations=5, factors=factors)
        problem.operands[4] = problem.operands[4].detach().T.contiguous().T.requires_grad_()
        assert len(assert_exact(problem, FP32_NOISE)) == 5 + len(factors)

    def test_the_widest_head(self):
        assert_exact(problem_of([7, 40], 1, 256, p=0.1), FP32_NOISE)

    def test_masked_rows_and_wholly_masked_tiles(self):
        problem = problem_of([100])
        ids = problem.ids.int().view(100, 100)
        ids[:32, :64], ids[32:64], ids[64:, 96:] = 0, 0, 0
        problem.ids = ids.flatten()
        assert_exact(problem)
        assert not problem.fused("triton")["out"][32:64].any()

    def test_strided_inputs(self):
        problem = problem_of([6, 40], 2)
        q, k, v, table = (x.detach() for x in problem.operands)
        strided = [torch.stack([q, k], 1)[:, 0], k.mT.contiguous().mT, torch.stack([k, v], 1)[:, 1]]
        problem.operands = [x.requires_grad_() for x in (*strided, table.T.contiguous().T)]
        problem.grad_out = problem.grad_out.mT.contiguous().mT
        assert_exact(problem)

    @pytest.mark.parametrize("wanted", [[3], [0, 1, 2]])
    def test_some_gradients_only(self, wanted):
        problem = problem_of([6, 40], 2, p=0.1)
        for index, operand in enumerate(problem.operands):
            operand.requires_grad_(index in wanted)
        assert len(assert_exact(problem)) == 1 + len(wanted)

    def test_wide_ids(self):
        problem = problem_of([6], relations=70_000)
        problem.operands[3].requires_grad_(DEVICE != "cpu")  # a program per relation
        assert_exact(problem)

    def test_a_table_gradient_in_several_windows(self, monkeypatch):
        monkeypatch.setattr(launch, "WINDOW_PAIRS", 1000)
        assert_exact(problem_of([9, 20, 50], 2, relations=5))

    def test_narrow_rows_of_pairs(self):
        assert_exact(problem_of([17], 16, 4, torch.bfloat16, relations=2))


@pytest.mark.skipif(DEVICE != "cpu", reason="the other tests meet real tensor cores")
@pytest.mark.parametrize("dim", [10, 32])
def test_fp32_on_emulated_tensor_cores(monkeypatch, dim):
    """TF32 matmuls ignore the last 13 bits of their operands, and truncate after each 8 terms."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    calls = []

    def dot(a, b, start, *options):
        calls.append(1)
        a, b = ((x.data.view(np.int32) & -(1 << 13)).view(np.float32) for x in (a, b))
        total = start.data
        for k in range(0, len(b), 8):
            exact = total + a[:, k : k + 8].astype(np.float64) @ b[k : k + 8]
            total = (exact.view(np.int64) & -(1 << 29)).view(np.float64).astype(np.float32)
        return TensorHandle(total, start.dtype.scalar)

    monkeypatch.setattr(interpreter_builder, "create_dot", dot)
    assert_exact(problem_of([24, 40], 1, dim, p=0.1))
    assert calls


@pytest.mark.usefixtures("poisoned_buffers")
@pytest.mark.parametrize("slots, reductions", [(3, 1), (2, 2), (1, 3)])
def test_layers_share_reductions_as_memory_allows(monkeypatch, slots, reductions):
    problem = problem_of([5, 10], 2, relations=4)
    monkeypatch.setattr(launch, "MAX_BUFFERED_SCORES", slots * 2 * table_gradient.BLOCK)
    calls = []
    monkeypatch.setattr(launch, "add_rows", lambda *x: calls.append(table_gradient.add_rows(*x)))
    q, k, v, table = (x.detach() for x in problem.operands)
    pairs = launch.prepare(PairLayout.of(problem.sizes, problem.ids), table)
    inputs = (q, k, v, pairs, None, 0.0, 10**-0.5)
    outputs = launch.forward(*inputs, save=True)
    sums = launch.BiasGradient(pairs, q.dtype, 3)
    for factor in (1, 2, 4):
        launch.backward(*inputs, *outputs, factor * problem.grad_out, sums)
    assert_close(sums.result(), 7 * problem.plain(torch.float64)["grad_table"], 2e-6)
    assert len(calls) == reductions


@pytest.mark.parametrize("dtype", [torch.uint16, torch.int32, torch.int64])
def test_sums_by_id_on_each_side_of_a_block(dtype):
    counts = torch.tensor([128, 0, 1, 127, 129, 255, 0, 400, 3])
    ids = torch.repeat_interleave(counts)[torch.randperm(counts.sum())].to(DEVICE)
    rows = torch.randint(-9, 9, (len(ids), 35), device=DEVICE).float()
    found = torch.ones(len(counts), 35, device=DEVICE)
    expected = found.index_add(0, ids, rows)
    table_gradient.add_rows(rows, ids.to(dtype), found)
    assert torch.equal(found, expected)


def test_dropout_under_a_recovered_mask():
    n, p = 40, 0.3
    batch = gf.collate([path_graph(n - 1)], tiny_model().config).to(DEVICE)
    q, k, v, grad_out = torch.randn(4, n, 2, n, device=DEVICE)
    table = torch.randn(batch.num_relations, 2, device=DEVICE)

    def fused(*operands):
        torch.manual_seed(1)
        return gf.attention(*operands, batch, p, backend="triton")

    one_hot = torch.eye(n, device=DEVICE)[:, None].expand(-1, 2, -1)
    kept = fused(0 * q, k, one_hot, 0 * table) > 0
    assert abs(kept.float().mean() - (1 - p)) < 0.03
    inputs = [x.requires_grad_() for x in (q, k, v, table)]
    bias = table.double()[batch.relation_ids.long().view(n, n)].mT
    weights = (torch.einsum("ihd,jhd->ihj", q.double(), k.double()) / n**0.5 + bias).softmax(-1)
    out, expected = (
        fused(*inputs),
        torch.einsum("ihj,jhd->ihd", weights * kept / (1 - p), v.double()),
    )
    assert_close(out, expected, 2e-6)
    found, exact = (torch.autograd.grad(y, inputs, grad_out.to(y.dtype)) for y in (out, expected))
    for gradient, truth in zip(found, exact, strict=True):
        assert_close(gradient, truth, 2e-6)


def test_results_do_not_depend_on_the_order_of_programs(monkeypatch):
    """The interpreter runs the grid backwards; a GPU picks its own order each time."""
    monkeypatch.setattr(launch, "WINDOW_PAIRS", 3000)
    expected = problem_of([9, 9, 20, 70], 2, p=0.1, relations=5).fused("triton")
    visited = []
    if DEVICE == "cpu":
        from triton.runtime.interpreter import interpreter_builder as builder

        set_index = builder.set_grid_idx

        def backwards(*index):
            visited.append([size - 1 - i for i, size in zip(index, builder.grid_dim, strict=True)])
            set_index(*visited[-1])

        monkeypatch.setattr(builder, "set_grid_idx", backwards)
    found = problem_of([9, 9, 20, 70], 2, p=0.1, relations=5).fused("triton")
    assert DEVICE != "cpu" or visited[0][0] > visited[1][0]
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_the_step_that_check_takes():
    fields = {"embedding_dim": 16, "ffn_embedding_dim": 16, "num_attention_heads": 2}
    fields |= {"multi_hop_max_dist": 1, "pre_layernorm": True}
    ratios = step_ratios(torch.device(DEVICE), "triton", torch.float16, True, **fields)
    assert len(ratios) == 5 and all(ratio <= 1 for ratio in ratios.values()), ratios


def test_opcheck():
    problem = problem_of([4, 9], relations=3)
    seed = torch.tensor(5, device=DEVICE)
    inputs = Attention(*problem.operands, PairLayout.of(problem.sizes, problem.ids), seed, 0.2, 0.4)
    arguments = ("triton", True, *ATTENTION.flatten(inputs))
    assert set(torch.library.opcheck(ATTENTION.operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("wrong", [23, -1])
def test_an_id_outside_the_table_spoils_its_row_alone(wrong):
    problem = problem_of([5])
    problem.ids = problem.ids.int()
    problem.ids[4 * 5 + 1] = wrong
    out = problem.fused("triton")["out"]
    assert out[4].isnan().all() and out[:4].isfinite().all()


def test_ids_refilled_in_place_take_effect():
    with torch.inference_mode():
        batch = gf.collate(random_graphs(6), tiny_model().config).to(DEVICE)
        operands = torch.randn(3, 7, 1, 4, device=DEVICE)
        table = torch.randn(batch.num_relations, 1, device=DEVICE)
        for _ in range(2):
            found, expected = (
                gf.attention(*operands, table, batch, backend=backend)
                for backend in ("triton", "reference")
            )
            assert_close(found, expected)
            batch.relation_ids.copy_(batch.relation_ids.int().roll(3))


@pytest.mark.parametrize("mode", ["plain", "checkpoint", "compile", "autocast"])
def test_the_model(mode):
    model = tiny_model(num_attention_heads=2, multi_hop_max_dist=1).to(DEVICE)
    forward = model
    if mode == "compile":
        backend = "inductor" if DEVICE == "cuda" else "aot_eager"
        forward = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for sizes in [(5, 7, 3), (4, 18, 6, 2, 3)][: 1 + (mode == "compile")]:
        batch = gf.collate(random_graphs(*sizes), model.config).to(DEVICE)
        results = []
        for model.backend in ("triton", "reference"):
            run = forward if model.backend == "triton" else model
            with torch.autocast(DEVICE, torch.float16, enabled=mode == "autocast"):
                out = (
                    checkpoint(run, batch, use_reentrant=False)
                    if mode == "checkpoint"
                    else run(batch)
                )
            model.zero_grad()
            out.float().square().mean().backward()
            results.append({"out": out} | {name: x.grad for name, x in model.named_parameters()})
        assert_gradients_close(*results, 1e-2 if mode == "autocast" else 1e-5)


@needs_gpu
def test_a_step_never_waits_for_the_device():
    model = tiny_model(attention_dropout=0.1).cuda()
    batch = gf.collate(random_graphs(5, 20, 90), model.config).pin_memory()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model(batch.to("cuda", non_blocking=True)).sum()
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@needs_gpu
def test_a_large_graph_holds_no_scores():
    problem = problem_of([16384], 32, 24, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    assert problem.fused("triton")["grad_table"].isfinite().all()
    assert torch.cuda.max_memory_allocated() < 32 * 16384**2 * 2 / 4
