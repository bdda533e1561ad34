"""Runs the pointwise steps of a described layer: chooses a backend, or calls an opaque module."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..chooser import choose, pads_attention
from ..description import ACTIVATIONS, Norm, OpaqueModule
from . import cpu, triton  # noqa: F401 (cpu registers its kernels)
from .definition import ADD_NORM, GELU, AddNorm, Gelu


def normalize(norm: Norm | OpaqueModule, x: Tensor) -> Tensor:
    if isinstance(norm, OpaqueModule):
        return norm.module(x)
    return F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)


def add_norm(
    residual: Tensor,
    branch: Tensor,
    dropout: float | OpaqueModule,
    seed: Tensor | None,
    norm: Norm | OpaqueModule | None,
    backend: str,
) -> Tensor:
    """`norm(residual + dropout(branch))`"""
    if isinstance(dropout, OpaqueModule):
        branch, dropout = dropout.module(branch), 0.0
    if isinstance(norm, OpaqueModule):
        return norm.module(add_norm(residual, branch, dropout, seed, None, backend))
    weight, bias, eps = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    fits = branch.shape == residual.shape and branch.dtype is not torch.float64
    route = choose(backend, residual, branch).name if fits else "reference"
    if route == "triton" and triton.add_norm_obstacle(backend, residual, branch, norm, dropout > 0):
        route = "reference"
    if dropout and route == "reference" and pads_attention(backend, branch):
        # SDPA draws its own masks anyway, and the kernels' hash is slow in plain PyTorch.
        branch, dropout = F.dropout(branch, dropout), 0.0
    return ADD_NORM(AddNorm(residual, branch, weight, bias, eps, seed, dropout), route)


def activate(
    x: Tensor,
    activation: str | OpaqueModule,
    dropout: float | OpaqueModule,
    seed: Tensor | None,
    backend: str,
) -> Tensor:
    """`dropout(activation(x))`"""
    if isinstance(dropout, OpaqueModule):
        return dropout.module(activate(x, activation, 0.0, None, backend))
    if activation == "gelu":
        route = choose(backend, x).name
        if route == "cpu" or (
            route == "triton" and not triton.gelu_obstacle(backend, x, dropout > 0)
        ):
            return GELU(Gelu(x, seed, dropout), route)
    x = activation.module(x) if isinstance(activation, OpaqueModule) else ACTIVATIONS[activation](x)
    return add_norm(torch.zeros_like(x), x, dropout, seed, None, backend) if dropout else x
