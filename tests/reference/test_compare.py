"""The error measure that all comparisons with plain PyTorch share."""

import math

import pytest
import torch

from graphormer_fast.reference.compare import error_ratio, relative_error


def test_the_error_is_a_ratio_of_norms():
    found, exact = torch.randn(2, 5, 7, dtype=torch.float64)
    assert relative_error(found, exact) == pytest.approx((found - exact).norm() / exact.norm())


@pytest.mark.parametrize(
    "found, exact, error",
    [
        ([], [], 0),
        ([0.0], [0.0], 0),
        ([1.0], [0.0], math.inf),
        ([3.0, -math.inf], [2.0, -math.inf], 0.5),
        ([2.0, 0.0], [2.0, -math.inf], math.inf),
        ([math.nan], [0.0], math.nan),
        ([math.nan], [math.nan], math.nan),
    ],
)
def test_zeros_and_values_that_are_not_finite(found, exact, error):
    measured = relative_error(torch.tensor(found), torch.tensor(exact))
    assert measured == pytest.approx(error, nan_ok=True)


def test_shapes_are_not_broadcast():
    with pytest.raises(ValueError, match=r"\[3, 1\] with \[3\]"):
        relative_error(torch.ones(3, 1), torch.ones(3))


def test_twice_the_error_of_plain_pytorch_or_one_rounding_is_allowed():
    exact = torch.ones(4, dtype=torch.float64)
    assert error_ratio(exact + 0.2, exact - 0.1, exact, torch.float32) == pytest.approx(1)
    assert error_ratio(exact + 2**-7, exact, exact, torch.bfloat16) == pytest.approx(1)
    assert error_ratio(exact + 0.1, exact, exact, torch.float32, 0.2) == pytest.approx(0.5)
