"""The Triton kernels of add_norm and GELU against fp64."""

import pytest
import torch
from operator_checks import (
    BF16,
    DEVICE,
    DTYPES,
    F16,
    F32,
    assert_exact,
    integers,
    leaf,
)

from graphormer_fast.ops.pointwise.op import ADD_NORM, GELU, AddNorm, Gelu

pytest.importorskip("triton")

from graphormer_fast.kernels.pointwise import launch

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


@pytest.mark.parametrize(
    "rows, width, p, dtypes, normed",
    [
        (1, 3, 0.0, (F32, F32), True),
        (35, 80, 0.3, (F32, F32), True),
        (17, 80, 0.3, (F32, BF16), True),
        (5, 768, 0.1, (BF16, BF16), True),
        (3, 2100, 0.0, (F16, F16), True),
        (9, 33, 0.3, (F16, F32), False),
        (9, 32, 1.0, (F32, F32), False),
    ],
)
def test_add_norm(rows, width, p, dtypes, normed):
    residual, branch = (leaf(rows, width, dtype=dtype) for dtype in dtypes)
    norm = [leaf(width, dtype=dtypes[0]) if normed else None for _ in range(2)]
    assert_exact(ADD_NORM, AddNorm(residual, branch, *norm, 1e-5, integers(2**62), p))


def test_add_norm_far_from_zero_and_strided():
    residual = (leaf(48, 7) + 100).T
    inputs = AddNorm(residual, leaf(7, 96)[:, ::2], leaf(96)[::2], leaf(48), 1e-5, None, 0.0)
    assert_exact(ADD_NORM, inputs)


def test_a_backward_program_takes_several_tiles(monkeypatch):
    monkeypatch.setattr(launch, "_MAX_PROGRAMS", 2)
    x, branch = leaf(11, 600), leaf(11, 600)
    assert_exact(ADD_NORM, AddNorm(x, branch, leaf(600), leaf(600), 1e-5, integers(2**62), 0.2))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows, width, p", [(40, 1, 0.0), (19, 200, 0.3)])
def test_gelu(rows, width, p, dtype):
    x = torch.linspace(-12, 12, rows * width).view(rows, width).to(DEVICE, dtype)
    assert_exact(GELU, Gelu(x.requires_grad_(), integers(2**62), p))
