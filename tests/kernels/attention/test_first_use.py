"""What "auto" does with a GPU on which Triton is too old, fails or computes something else."""

import warnings

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.ops import chooser, first_use
from graphormer_fast.ops.attention import op as attention
from helpers import assert_close, random_graphs, tiny_config

pytest.importorskip("triton")

from graphormer_fast.kernels.attention import launch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = gf.collate(random_graphs(3, 5), tiny_config()).to(DEVICE)


@pytest.fixture(autouse=True)
def padded_calls(monkeypatch):
    """A device that was never seen, and on which "auto" takes Triton."""
    padded, calls = attention.padded_attention, []
    monkeypatch.setitem(chooser.AUTO_BACKENDS, "cpu", "triton")
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(first_use, "_warned", set())
    monkeypatch.setattr(attention, "padded_attention", lambda *x: calls.append(1) or padded(*x))
    return calls


def operands(dim=4):
    shapes = [(BATCH.num_tokens, 1, dim)] * 3 + [(BATCH.num_relations, 1)]
    return [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


def assert_right(inputs):
    found, exact = (gf.attention(*inputs, BATCH, backend=name) for name in ("auto", "reference"))
    assert_close(found, exact)
    gradients = (torch.autograd.grad(out.square().sum(), inputs) for out in (found, exact))
    for ours, truth in zip(*gradients, strict=True):
        assert_close(ours, truth)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_right_kernels_are_tried_once_and_disturb_nothing(padded_calls, dtype):
    inputs, results = operands(), []
    with warnings.catch_warnings(), torch.autocast(DEVICE, dtype, dtype != torch.float32):
        warnings.simplefilter("error", UserWarning)
        for backend in ("auto", "auto", "triton"):
            torch.manual_seed(3)
            results.append(gf.attention(*inputs, BATCH, 0.3, backend=backend))
    assert all(torch.equal(result, results[-1]) for result in results)
    assert list(first_use._verdicts.values()) == [""] and not padded_calls


def fail(*arguments):
    raise RuntimeError("ptxas fatal")


@pytest.mark.parametrize(
    "name, spoil, message",
    [
        ("forward", lambda f: fail, "kernels of attention fail on .*ptxas fatal"),
        ("forward", lambda f: lambda *x: [y * 1.01 for y in f(*x)], "the result is off"),
        ("backward", lambda f: lambda *x: f(*x) * float("nan"), "a gradient is off"),
        ("add_rows", lambda f: lambda rows, ids, into: f(rows[1:], ids[1:], into), "a gradient"),
    ],
)
def test_bad_kernels_give_one_warning_and_sdpa(monkeypatch, padded_calls, name, spoil, message):
    monkeypatch.setattr(launch, name, spoil(getattr(launch, name)))
    dims = [4, 4, 5] if "fail" in message else [4]
    with pytest.warns(UserWarning, match=message) as caught:
        for dim in dims:
            assert_right(operands(dim))
    assert sum(warning.category is UserWarning for warning in caught) == 1
    assert len(padded_calls) == len(dims)


def test_a_named_backend_is_not_tried(monkeypatch):
    monkeypatch.setattr(launch, "forward", fail)
    with pytest.raises(RuntimeError, match="ptxas"):
        gf.attention(*operands(), BATCH, backend="triton")


def test_a_trial_runs_while_torch_compiles(padded_calls):
    inputs = operands()
    compiled = torch.compile(gf.attention, fullgraph=True, dynamic=True, backend="eager")
    assert_close(compiled(*inputs, BATCH), gf.attention(*inputs, BATCH, backend="reference"))
    assert list(first_use._verdicts.values()) == [""] and not padded_calls


def test_an_old_triton(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr("triton.__version__", "3.3.1")
    monkeypatch.setattr(chooser, "triton_obstacle", chooser.triton_obstacle.__wrapped__)
    monkeypatch.setattr(chooser, "_warned", set())
    with pytest.raises(ValueError, match=r"Triton 3\.3\.1 is too old"):
        gf.attention(*operands(), BATCH, backend="triton")
    with torch._subclasses.FakeTensorMode(), pytest.warns(UserWarning, match="padded.*too old"):
        q = torch.empty(5, 2, 4, device="cuda")
        assert attention.choose_attention("auto", q, q, q, q, None, False).name == "padded"
