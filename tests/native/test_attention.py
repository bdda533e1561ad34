"""Both CPU attention kernels against fp64, on every instruction set that this machine has."""

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast._native import C
from graphormer_fast.layout import PairLayout
from graphormer_fast.ops.attention.op import attend
from graphormer_fast.selfcheck import FACTORS, FP32_NOISE, error_ratios, random_problem

pytestmark = pytest.mark.usefixtures("poisoned_buffers", "attention_kernel")


def assert_exact(problem):
    ratios = error_ratios(problem, "cpu", FP32_NOISE)
    assert all(ratio <= 1 for ratio in ratios.values()), ratios
    return ratios


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize(
    "heads, dim", [(1, 1), (3, 2), (5, 7), (8, 10), (17, 3), (32, 16), (32, 24), (16, 32), (2, 256)]
)
def test_shapes(isa, heads, dim, p):
    assert_exact(random_problem([1, 2, 3, 4, 5, 13, 44, 50], heads, dim, dropout_p=p))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_block_edges_and_graphs_that_threads_share(isa, set_threads, threads):
    set_threads(threads)
    assert_exact(random_problem([12, 32, 33, 42, 43, 48, 49, 96, 97, 301], 4, 6, dropout_p=0.1))


@pytest.mark.parametrize("threads", [1, 3])
def test_block_edges_of_wide_heads(isa, set_threads, threads):
    set_threads(threads)
    assert_exact(random_problem([16, 17, 64, 65, 128, 129, 192, 193, 390], 1, 52, dropout_p=0.1))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dim", [3, 10])
def test_block_edges_of_paired_queries(set_threads, threads, dim):
    set_threads(threads)
    assert_exact(random_problem([23, 24, 25, 64, 65, 193], 8, dim, dropout_p=0.1))


@pytest.mark.parametrize("factors", [FACTORS[:1], FACTORS[1:], FACTORS])
@pytest.mark.parametrize("heads, dim, p", [(8, 10, 0.2), (17, 3, 0.0), (1, 40, 0.2)])
def test_factors(isa, heads, dim, p, factors):
    assert_exact(random_problem([1, 2, 13, 44, 50], heads, dim, dropout_p=p, factors=factors))


@pytest.mark.parametrize("threads, relations", [(1, 23), (3, 70_000)])
def test_factors_at_block_edges(isa, set_threads, threads, relations):
    set_threads(threads)
    options = {"dropout_p": 0.1, "relations": relations, "factors": FACTORS}
    assert_exact(random_problem([33, 43, 49, 193], 8, 3, **options))


def test_every_head_dim():
    for dim in (*range(1, 130), 200, 255, 256):
        assert_exact(random_problem([19], 16, dim))


def test_graphs_of_one_token_have_no_gradient_for_their_scores(isa):
    problem = random_problem([1, 1, 1], 2, 64, dropout_p=0.3)
    problem.ids = torch.tensor([1, 2, 3], dtype=torch.int32)
    found = problem.fused("cpu")
    assert found["grad_v"].any() and not any(
        found[name].any() for name in ("grad_q", "grad_k", "grad_table")
    )


@pytest.mark.parametrize("heads", [1, 3, 8, 16])
def test_a_bias_per_pair_with_spare_pairs_and_empty_graphs(isa, heads, set_threads):
    set_threads(3)
    problem = random_problem([5, 140, 1], heads, 20, dropout_p=0.1)
    *qkv, table = problem.operands
    bias = table.detach()[problem.ids.long()]
    problem.operands[3], problem.ids = bias.requires_grad_(), torch.arange(len(bias)).int()
    expected = problem.plain(torch.float64)

    longer = torch.cat([bias.detach(), torch.full((9, heads), torch.nan)]).requires_grad_()
    layout = PairLayout.of(torch.tensor([5, 0, 140, 1, 0]), problem.ids, True)
    layout = layout._replace(ids=torch.arange(len(longer)).int())
    torch.manual_seed(0)
    found = problem.gradients_of(attend(*qkv, longer, layout, 0.1, None, "cpu"), [*qkv, longer])
    found["grad_table"], spare = found["grad_table"].split([len(bias), 9])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5, check_dtype=False)
    assert not spare.any()


def test_results_repeat_bit_for_bit(set_threads):
    set_threads(3)
    problem = random_problem([200, 30, 31, 9], 2, 48, dropout_p=0.2)
    torch.testing.assert_close(problem.fused("cpu"), problem.fused("cpu"), atol=0, rtol=0)


def test_one_kernel_goes_back_from_the_other_ones_stats(attention_kernel):
    problem = random_problem([9, 150], 3, 40, dropout_p=0.2)
    torch.manual_seed(0)
    out = attend(*problem.operands, PairLayout.of(problem.sizes, problem.ids), 0.2, None, "cpu")
    C.select_attention_kernel({"heads": "keys", "keys": "heads"}[attention_kernel])
    found, expected = problem.gradients_of(out, problem.operands), problem.plain(torch.float64)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5, check_dtype=False)


def test_the_shape_chooses_the_kernel(isa, attention_kernel):
    assert C.attention_kernel(8, 10, 24) == attention_kernel
    with pytest.raises(ValueError, match="not one of: heads keys"):
        C.select_attention_kernel("queries")
    C.select_attention_kernel("")
    shapes = {"heads": (32, 24, 24), "keys": (1, 64, 24)}
    assert all(C.attention_kernel(*shape) == name for name, shape in shapes.items())
    assert [C.attention_kernel(16, 64, size) for size in (24, 500)] == ["heads", "keys"]
    heads, dim, size = shapes[attention_kernel]
    config = gf.GraphormerConfig(
        num_hidden_layers=0, num_attention_heads=heads, embedding_dim=heads * dim
    )
    assert f"C++ kernel: {attention_kernel} in the vector lanes" in gf.explain(
        gf.Graphormer(config)
    )
    problem = random_problem([size], heads, dim)
    chosen = problem.fused("cpu")["out"]
    for name in shapes:
        C.select_attention_kernel(name)
        assert torch.equal(problem.fused("cpu")["out"], chosen) == (name == attention_kernel)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types(dtype):
    assert_exact(random_problem([9, 60], 8, 10, dtype, dropout_p=0.1))


def test_wide_ids(isa):
    assert_exact(random_problem([30, 70], 8, 4, relations=70_000))


@pytest.mark.parametrize("wanted", [[3], [0, 1, 2], [1], [2, 3], [4], [0, 5]])
def test_some_gradients_only(isa, wanted):
    problem = random_problem([5, 60], 8, 10, dropout_p=0.1, factors=FACTORS * (max(wanted) > 3))
    for index, operand in enumerate(problem.operands):
        operand.requires_grad_(index in wanted)
    assert len(assert_exact(problem)) == 1 + len(wanted)


def test_strided_inputs(isa):
    problem = random_problem([6, 50], 8, 10)
    q, k, v, table = (x.detach() for x in problem.operands)
    strided = [torch.stack([q, k], 1)[:, 0], k.mT.contiguous().mT, v[:1].expand_as(v)]
    problem.operands = [x.requires_grad_() for x in (*strided, table.T.contiguous().T)]
    problem.grad_out = problem.grad_out.mT.contiguous().mT
    assert_exact(problem)


@pytest.mark.parametrize("factors", [(), FACTORS])
def test_masked_rows_and_relations_give_zeros(isa, factors):
    found = random_problem([70], 8, 10, factors=factors).fused("cpu")
    assert not any(found[f"grad_{name}"][0].any() for name in ("table", *factors))
    assert not found["out"][1].any() and not found["grad_q"][1].any()
    assert all(x.isfinite().all() for x in found.values())


def test_a_huge_finite_mask_acts_like_in_softmax(isa):
    problem = random_problem([20, 70], 8, 10)
    problem.operands[3].detach()[0] = torch.finfo(torch.float32).min
    found, plain = problem.fused("cpu"), problem.plain(torch.float32)
    torch.testing.assert_close(found, plain, atol=1e-4, rtol=1e-4)


def test_nan_stays_in_its_graph(isa):
    problem = random_problem([9, 9], 8, 10)
    problem.operands[1].detach()[3] = float("nan")
    out = problem.fused("cpu")["out"]
    assert out[0].isnan().all() and out[9:].isfinite().all()
