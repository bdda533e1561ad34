"""Chooses attention's backend for a call."""

import torch
from torch import Tensor

from ..._native import C
from ...layout import PairLayout
from .. import first_use
from ..chooser import Route, autocast_dtype, choose, ids_variant, pads_attention, warn_once


def choose_attention(
    backend: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    layout: PairLayout | None,
    drops: bool,
    warns: bool = True,
) -> Route:
    route = choose(backend, q, k, v, table)
    if route.name == "triton" and backend == "auto":
        grad = torch.is_grad_enabled()
        route = first_use.checked(
            route,
            backend,
            "ops.attention.triton:trial",
            q.device,
            q.dtype,
            *q.shape[1:],
            drops,
            grad and (q.requires_grad or k.requires_grad or v.requires_grad),
            table.dtype,
            *ids_variant(layout),
            grad and table.requires_grad,
        )
        return Route("padded", route.reason) if route.reason else route
    if not route.reason:
        return route
    pads = pads_attention(backend, q)
    if backend == "auto" and warns:
        how = "on padded graphs" if pads else "in plain PyTorch"
        warn_once(f"attention runs {how}, which is slow: {route.reason}")
    return Route("padded", route.reason) if pads else route


def explain_attention(backend: str, like: Tensor, heads: int, head_dim: int, drops: bool) -> Route:
    """For weights like this one. C++ has two attention kernels, and chooses by shape."""
    grad = torch.is_grad_enabled()
    table = like.new_zeros((1, heads), requires_grad=grad)
    dtype = None if like.dtype is torch.float64 else autocast_dtype(like.device.type)
    q = like.new_zeros((1, heads, head_dim), dtype=dtype, requires_grad=grad)
    route = choose_attention(backend, q, q, q, table, None, drops, warns=False)
    if route.name != "cpu":
        return route
    small, large = (C.attention_kernel(heads, head_dim, size) for size in (1, 1 << 14))
    other = "" if small == large else f", or {large} for large graphs"
    return Route(route.name, f"{small} in the vector lanes{other}")
