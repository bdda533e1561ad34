"""Every choice of a route, with its reason."""

import operator
import os
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .._native import C
from ..kernels.run import WIDEST
from ..layout import PairLayout
from . import first_use
from .description import PLAIN_TENSORS, Called, LinearWeights, Norm

BACKENDS = ("auto", "cpu", "triton", "padded", "reference")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The lookups' gradient scans all tokens or relations in each program. Beyond this, torch's sorts.
MOST_LOOKUPS = 1 << 16

_warned: set[str] = set()
_warned_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Route(NamedTuple):
    name: str
    """A backend's kernel, "reference" for plain PyTorch, or for a layer "steps"."""
    reason: str = ""
    """Why no faster route is taken."""


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work, which see through no kernel."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_capturing() -> bool:
    """Whether a user's own CUDA graph records this call."""
    if torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        return False
    return torch.cuda.is_current_stream_capturing()


@torch.compiler.assume_constant_result  # torch 2.11 cannot trace the call
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


def autocast_dtype(device: str) -> torch.dtype | None:
    enabled = _has_autocast(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


@torch.compiler.assume_constant_result
def _obstacle(backend: str, device: str, dtype: torch.dtype) -> str:
    """Why these kernels cannot take such tensors."""
    if backend == "cpu" and device != "cpu":
        return f"the CPU kernels cannot take {device} tensors"
    if backend == "triton":
        if device != "cuda" and not (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
            return f"the Triton kernels cannot take {device} tensors"
        if missing := first_use.triton_obstacle():
            return missing
    return "" if dtype in KERNEL_DTYPES else f"the kernels cannot take {dtype}"


def choose(backend: str, x: Tensor, *others: Tensor | None) -> Route:
    """The kernels for these tensors. A named backend that cannot run is an error."""
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    if backend in ("padded", "reference"):
        return Route("reference", f'backend="{backend}" was asked for')
    device = x.device.type
    chosen = backend if backend != "auto" else "triton" if device == "cuda" else "cpu"
    obstacle = _obstacle(chosen, device, x.dtype)
    for tensor in (x, *others):
        if tensor is not None and type(tensor) not in PLAIN_TENSORS:
            obstacle = f"the kernels cannot take a {type(tensor).__name__}"
    if is_transformed():
        obstacle = "torch.func and forward-mode AD cannot see through the kernels"
    if obstacle and backend != "auto":
        raise ValueError(f'backend={backend!r} cannot run: {obstacle}; use backend="auto"')
    return Route("reference", obstacle) if obstacle else Route(chosen)


def pads_attention(backend: str, x: Tensor) -> bool:
    """Whether attention without a kernel of ours is SDPA, which has no forward-mode derivative."""
    return backend == "padded" or (backend == "auto" and not x.is_cpu and not is_transformed())


def ids_variant(layout: PairLayout | None) -> tuple[torch.dtype, bool]:
    return (torch.uint16, False) if layout is None else (layout.ids.dtype, layout.distinct)


@torch.compiler.assume_constant_result
def linear_is_faster(inputs: int, outputs: int, format: str = "fp32") -> bool:
    return C.linear_is_faster(inputs, outputs, format)


def choose_linear(backend: str, x: Tensor, affine: LinearWeights) -> Route:
    weight = affine.weight
    route = choose(backend, x)
    if route.name != "cpu":
        return Route("reference", route.reason)
    if autocast_dtype("cpu") or not (x.dtype is weight.dtype is torch.float32 and weight.is_cpu):
        return Route("reference", "the C++ product takes fp32 alone")
    outputs, inputs = map(operator.index, weight.shape)  # constants, also for the compiler
    if x.dim() != 2 or not x.shape[0] or not linear_is_faster(inputs, outputs):
        return Route("reference", f"torch's own product is as fast for {inputs} x {outputs}")
    return route


def checked(route: Route, backend: str, trial: str, operands: list[Tensor], *rest: Any) -> Route:
    """A trial begins with the first operand's dtype and width, and whether gradients are due."""
    x, grad = operands[0], torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    variant = (x.dtype, x.shape[-1], grad, *rest)
    return first_use.checked(route, backend, f"ops.{trial}", x.device, *variant)


def drops_in_torch(backend: str, route: Route, x: Tensor) -> bool:
    """Beside SDPA, masks need not be the kernels', whose hash is slow in plain PyTorch."""
    return route.name == "reference" and pads_attention(backend, x)


def choose_add_norm(
    backend: str, residual: Tensor, branch: Tensor, norm: Norm | None, drops: bool
) -> Route:
    if branch.shape != residual.shape or branch.dtype is torch.float64:
        return Route("reference", "the branch differs from the residual")
    route = choose(backend, residual, branch)
    if route.name != "triton":
        return route
    width, vectors = residual.shape[-1], () if norm is None else (norm.weight, norm.bias)
    if residual.dim() != 2 or width > WIDEST:
        return Route("reference", f"Triton's LayerNorm takes rows of up to {WIDEST} values")
    for x in vectors:
        if x.shape != (width,) or x.device != residual.device or x.dtype not in KERNEL_DTYPES:
            return Route("reference", "the norm differs in shape, dtype or device")
    operands = [residual, branch, *vectors]
    dtypes = [x.dtype for x in operands[1:]]
    return checked(route, backend, "steps_triton:add_norm_trial", operands, drops, *dtypes)


def choose_gelu(backend: str, x: Tensor, drops: bool) -> Route:
    route = choose(backend, x)
    if route.name != "triton":
        return route
    if x.dim() != 2:
        return Route("reference", "Triton's GELU takes rows")
    return checked(route, backend, "steps_triton:gelu_trial", [x], drops)


def choose_lookups(
    backend: str,
    kind: str,
    vnode: Tensor,
    lookups: list[Any],
    items: int,
    features: int,
    hop_weights: Tensor | None = None,
) -> Route:
    """For the "embedding" of so many tokens, or the "table" of so many relations.

    `vnode` is [1, width], and an atom or an edge has so many `features`.
    """
    route = choose(backend, vnode, hop_weights)
    if route.name != "triton":
        return Route("reference", route.reason)
    for part in lookups:
        if type(part) is Called:
            return Route("reference", f"a table {part.reason}")
        if (part.weight.shape[1:], vnode.shape[0]) != (vnode.shape[1:], 1):
            return Route("reference", "the tables differ in width")
    tables = [vnode, *[part.weight for part in lookups]]
    tables += [] if hop_weights is None else [hop_weights]
    for x in tables:
        if x.dtype is not vnode.dtype or x.device != vnode.device:
            return Route("reference", "the tables differ in dtype or device")
    if items > MOST_LOOKUPS and torch.is_grad_enabled():
        return Route("reference", f"our gradient's scan is meant for up to {MOST_LOOKUPS} rows")
    trial = f"encodings_triton:{kind}_trial"
    return checked(route, backend, trial, tables, features, hop_weights is not None)


@torch.compiler.assume_constant_result
def warn_once(message: str) -> bool:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=5)
    return True


def warn_of_edit(model: nn.Module, name: str, reason: str) -> None:
    """Once per model, however many of its parts are edited."""
    if not torch.compiler.is_compiling() and model not in _warned_models:
        _warned_models.add(model)
        warnings.warn(
            f"{name} {reason}, so it takes a slower route; gf.explain(model) lists the routes",
            stacklevel=2,
        )
