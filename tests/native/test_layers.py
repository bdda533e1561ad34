"""The fused linear layers, residuals, LayerNorms and GELU against fp64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graphormer_fast.ops.description import describe_linear, describe_norm
from graphormer_fast.ops.layer import steps
from graphormer_fast.ops.linear import LINEAR, Linear
from helpers import assert_close

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


SEED = torch.tensor(3 << 40)


def linear(*inputs):
    return LINEAR(Linear(*inputs), "cpu")


def assert_same_function(fused, plain, *inputs):
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    results = []
    for function, arguments in ((fused, inputs), (plain, exact)):
        out = function(*arguments)
        grad_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
        wanted = [x for x in arguments if x.requires_grad]
        results.append([out, *torch.autograd.grad(out, wanted, grad_out)])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 2e-6)


@pytest.mark.parametrize("rows", [1, 8, 13, 1031])
@pytest.mark.parametrize("inputs, outputs", [(16, 16), (80, 80), (48, 112), (272, 32), (96, 64)])
def test_linear_layers(isa, rows, inputs, outputs):
    shapes = [(rows, inputs), (outputs, inputs), (outputs,), (48, inputs)]
    assert_same_function(
        lambda x, w, b, u: torch.cat([linear(x, w, b), linear(x, u, None)], 1),
        lambda x, w, b, u: torch.cat([F.linear(x, w, b), F.linear(x, u)], 1),
        *(torch.randn(shape, requires_grad=True) for shape in shapes),
    )


@pytest.mark.parametrize("frozen", range(3))
def test_linear_with_a_frozen_input(frozen):
    shapes = [(9, 32), (16, 32), (16,)]
    inputs = [torch.randn(shape, requires_grad=i != frozen) for i, shape in enumerate(shapes)]
    assert_same_function(linear, F.linear, *inputs)


def test_hooked_and_odd_layers_run_their_own_forward():
    hooked, odd, x = nn.Linear(16, 16), nn.Linear(16, 5), torch.randn(3, 16)
    hooked.register_forward_hook(lambda module, inputs, out: out + 1)
    for module in (hooked, odd):
        assert torch.equal(steps.linear(describe_linear(module), x, "auto"), module(x))


@pytest.mark.parametrize("p", [0.0, 0.25])
@pytest.mark.parametrize("width", [3, 16, 80, 100])
@pytest.mark.parametrize("normed", [False, True])
def test_add_norm(isa, width, p, normed):
    norm = nn.LayerNorm(width) if normed else None
    for parameter in norm.parameters() if normed else ():
        nn.init.normal_(parameter)
    exact_norm = copy.deepcopy(norm).double() if normed else nn.Identity()
    ones = torch.ones(700, width)

    def fused(residual, branch, norm=norm):
        return steps.add_norm(residual, branch, p, SEED, norm and describe_norm(norm), "auto")

    mask = fused(0 * ones, ones, None).double()
    assert abs((mask == 0).double().mean() - p) < 0.03
    inputs = [torch.randn_like(ones).requires_grad_() for _ in range(2)]
    assert_same_function(fused, lambda r, b: exact_norm(r + b * mask), *inputs)
    if normed:
        (fused(*inputs) * inputs[0]).sum().backward()
        (exact_norm(inputs[0] + inputs[1] * mask) * inputs[0]).sum().backward()
        assert_close(norm.weight.grad, exact_norm.weight.grad, 2e-6)
        assert_close(norm.bias.grad, exact_norm.bias.grad, 2e-6)


@pytest.mark.parametrize("p", [0.0, 0.25])
@pytest.mark.parametrize("width", [1, 16, 80, 117])
def test_gelu(isa, width, p):
    def fused(x):
        return steps.activate(x, "gelu", p, SEED, "auto")

    x = torch.linspace(-12, 12, 600 * width).view(600, width).requires_grad_()
    mask = fused(torch.full_like(x, 64.0)).double() / 64
    assert abs((mask == 0).double().mean() - p) < 0.06
    assert_same_function(fused, lambda x: F.gelu(x) * mask, x)
