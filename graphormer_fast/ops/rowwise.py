"""A layer's dropouts, residuals, LayerNorms and GELU.

On the CPU in fp32 they are fused in C++: there, torch's dropout alone takes longer than a slim
layer's matmuls. Elsewhere they are torch's own kernels, which `torch.compile` can fuse.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .._native import C
from .fusion import array, fusable, is_plain, optional_array
from .packed import draw_seed


def _dropout(p: float, like: Tensor) -> tuple[float, int]:
    return p, int(draw_seed(like.device)) if p > 0 else 0


def _add_norm(
    residual: Tensor,
    branch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dropout: tuple[float, int],
    normalized: Tensor | None = None,
    inverse_std: Tensor | None = None,
) -> Tensor:
    out = residual.new_empty(residual.shape)
    C.add_norm_forward(
        array(residual),
        array(branch),
        optional_array(weight),
        optional_array(bias),
        out.numpy(),
        optional_array(normalized),
        optional_array(inverse_std),
        eps,
        *dropout,
        torch.get_num_threads(),
    )
    return out


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, _, weight, _, _, ctx.dropout = inputs
        kept = (None, None) if weight is None else (x.new_empty(x.shape), x.new_empty(len(x)))
        ctx.save_for_backward(weight, *kept)
        return _add_norm(*(*inputs, *kept))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, normalized, inverse_std = ctx.saved_tensors
        d_residual = d_out.new_empty(d_out.shape)
        d_branch = d_out.new_empty(d_out.shape) if ctx.dropout[0] > 0 else None
        d_affine = None if weight is None else d_out.new_empty((2, d_out.shape[1]))
        C.add_norm_backward(
            array(d_out),
            optional_array(weight),
            optional_array(normalized),
            optional_array(inverse_std),
            d_residual.numpy(),
            optional_array(d_branch),
            optional_array(d_affine),
            ctx.dropout[0],
            ctx.dropout[1],
            torch.get_num_threads(),
        )
        d_weight, d_bias = (None, None) if d_affine is None else d_affine.unbind()
        return (
            d_residual,
            d_residual if d_branch is None else d_branch,
            d_weight,
            d_bias,
            None,
            None,
        )


def _gelu(x: Tensor, dropout: tuple[float, int], d_out: Tensor | None = None) -> Tensor:
    out = x.new_empty(x.shape)
    C.gelu(array(x), optional_array(d_out), out.numpy(), *dropout, torch.get_num_threads())
    return out


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: tuple[float, int]) -> Tensor:
        ctx.dropout = dropout
        ctx.save_for_backward(x)
        return _gelu(x, dropout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return _gelu(ctx.saved_tensors[0], ctx.dropout, d_out), None


def add_norm(residual: Tensor, branch: Tensor, p: float, norm: Any, backend: str) -> Tensor:
    """`norm(residual + dropout(branch, p))`. `norm` may be None."""
    if not (fusable(backend, branch) and residual.dtype == branch.dtype):
        x = residual + F.dropout(branch, p)
        return x if norm is None else norm(x)
    fuse_norm = is_plain(norm, nn.LayerNorm) and norm.bias is not None
    weight, bias, eps = (norm.weight, norm.bias, norm.eps) if fuse_norm else (None, None, 0.0)
    run = _AddNorm.apply if torch.is_grad_enabled() else _add_norm
    x = run(residual, branch, weight, bias, eps, _dropout(p, branch))
    return x if fuse_norm or norm is None else norm(x)


def activate(x: Tensor, activation: Callable[[Tensor], Tensor], p: float, backend: str) -> Tensor:
    """`dropout(activation(x), p)`."""
    if activation is not F.gelu or not fusable(backend, x):
        return F.dropout(activation(x), p)
    return (_Gelu.apply if torch.is_grad_enabled() else _gelu)(x, _dropout(p, x))
