"""Second derivatives, forward mode and torch.func, against the padded model in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import graphormer_fast as gf
from graphormer_fast.reference import dense_batch
from helpers import assert_close, assert_gradients_close, dense_twin, random_graphs, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:attention runs in plain PyTorch")

GRAPHS = random_graphs(6, 6, 6)


def twins(**options):
    """The model and its twin as functions of the perturbation, and a point."""
    model = tiny_model(**options)
    twin, batch = dense_twin(model), gf.collate(GRAPHS, model.config)
    dense = dense_batch(GRAPHS, model.config)
    functions = (lambda x: model(batch, x)), (lambda x: twin(dense, x.double().view(3, 6, 32)))
    return model, twin, functions, torch.randn(18, 32)


@pytest.mark.parametrize("pre_layernorm", [False, True])
def test_a_force_loss(pre_layernorm):
    model, twin, functions, x = twins(pre_layernorm=pre_layernorm)
    for function in functions:
        energy = function(x.requires_grad_()).square().sum()
        (force,) = torch.autograd.grad(energy, x, create_graph=True)
        (force.square().sum() + energy).backward()
    assert_gradients_close(dict(model.named_parameters()), twin.weights)


def test_a_differentiable_backward_pass_keeps_the_dropout_masks():
    *_, (function, _), x = twins(dropout=0.3, attention_dropout=0.3, activation_dropout=0.3)
    energy = function(x.requires_grad_()).square().sum()
    (fused,) = torch.autograd.grad(energy, x, retain_graph=True)
    assert_close(torch.autograd.grad(energy, x, create_graph=True)[0], fused)


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "jvp by two backward passes": lambda f, x: torch.autograd.functional.jvp(f, x, x.cos())[1],
    "batched gradients": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "dual tensors": dual,
    "func.jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "func.jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "func.vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, -x])),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    *_, functions, x = twins()
    assert_close(*(TRANSFORMS[name](function, x) for function in functions))


def test_a_named_backend_names_the_way_out():
    model, _, (function, _), x = twins()
    model.backend = "cpu"
    with pytest.raises(ValueError, match=r'torch\.func.*use backend="auto"'):
        torch.func.jacrev(function)(x)


def test_dense_attention_twice_with_a_learned_scale():
    x, bias, scale = torch.randn(2, 7, 3, 5), torch.randn(2, 7, 7, 3), torch.tensor(0.4)

    def plain(x, bias, scale):
        x = x.transpose(1, 2)
        return (F.softmax(scale * x @ x.mT + bias.permute(0, 3, 1, 2), -1) @ x).transpose(1, 2)

    def fused(x, bias, scale):
        return gf.dense_attention(x, x, x, bias, [7, 7], scale=scale)

    found = []
    for function, dtype in ((fused, torch.float32), (plain, torch.float64)):
        inputs = [one.to(dtype).clone().requires_grad_() for one in (x, bias, scale)]
        first = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        found.append([*first, *torch.autograd.grad(sum(g.square().sum() for g in first), inputs)])
    for ours, exact in zip(*found, strict=True):
        assert_close(ours, exact)
