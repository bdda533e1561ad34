"""Compares one operator's Triton kernels with its reference in fp64."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from graphormer_fast.reference.compare import error_ratio
from graphormer_fast.selfcheck import FP32_NOISE

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
F32, BF16, F16 = DTYPES = torch.float32, torch.bfloat16, torch.float16


def leaf(*shape, dtype=F32):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_()


def integers(high, *shape, low=0):
    return torch.randint(low, high, shape).to(DEVICE)


def both_passes(op, inputs, route):
    out = op(inputs, route)
    grad_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(BF16).to(out)
    wanted = [x for x in tree_leaves(inputs) if torch.is_tensor(x) and x.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, wanted, grad_out)]


def _to_fp64(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def assert_exact(op, inputs):
    """Each result may err twice as much as plain PyTorch in the same dtype, or one rounding."""
    exact = both_passes(op, tree_map_only(torch.Tensor, _to_fp64, inputs), "reference")
    plain, fused = (both_passes(op, inputs, route) for route in ("reference", "triton"))
    for index, (truth, theirs, ours) in enumerate(zip(exact, plain, fused, strict=True)):
        assert error_ratio(ours, theirs, truth, ours.dtype, FP32_NOISE) <= 1, index
    return fused
