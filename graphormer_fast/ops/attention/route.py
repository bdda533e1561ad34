"""Chooses attention's backend for a call."""

import torch
from torch import Tensor

from ...layout import PairLayout
from ..chooser import Route, autocast_dtype, choose, pads_attention, warn_once
from . import cpu, triton


def choose_attention(
    backend: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    layout: PairLayout | None,
    drops: bool,
    warns: bool = True,
    factors: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Route:
    route = choose(backend, q, k, v, table, *factors)
    if route.name == "triton":
        reason = triton.obstacle(backend, q, k, v, table, layout, drops, factors)
        return Route("padded", reason) if reason else route
    if not route.reason:
        return route
    pads = pads_attention(backend, q)
    if backend == "auto" and warns:
        how = "on padded graphs" if pads else "in plain PyTorch"
        warn_once(f"attention runs {how}, which is slow: {route.reason}")
    return Route("padded", route.reason) if pads else route


def explain_attention(backend: str, like: Tensor, heads: int, head_dim: int, drops: bool) -> Route:
    """The route for a model whose weights have the dtype and device of `like`."""
    grad = torch.is_grad_enabled()
    table = like.new_zeros((1, heads), requires_grad=grad)
    dtype = None if like.dtype is torch.float64 else autocast_dtype(like.device.type)
    q = like.new_zeros((1, heads, head_dim), dtype=dtype, requires_grad=grad)
    route = choose_attention(backend, q, q, q, table, None, drops, warns=False)
    return Route("cpu", cpu.describe_kernel(heads, head_dim)) if route.name == "cpu" else route
