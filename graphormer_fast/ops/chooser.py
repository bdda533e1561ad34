"""Chooses a backend by device and dtype. Each operator's folder adds the checks of its kernels."""

import functools
import os
import warnings
import weakref
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .description import PLAIN_TENSORS

BACKENDS = ("auto", "cpu", "triton", "padded", "reference")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The kernels that "auto" tries on each type of device. The default is "cpu".
AUTO_BACKENDS = {"cuda": "triton"}

_OLDEST_TRITON = (3, 4)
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


@functools.cache
def triton_obstacle() -> str:
    """Why no kernel of ours can be compiled here, or nothing."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is too old; the kernels need 3.4, as torch 2.8 has"
    return ""


@torch.compiler.assume_constant_result
def _obstacle(backend: str, device: str, dtype: torch.dtype) -> str:
    """Why these kernels cannot take such tensors."""
    if backend == "cpu" and device != "cpu":
        return f"the CPU kernels cannot take {device} tensors"
    if backend == "triton":
        if device != "cuda" and not (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
            return f"the Triton kernels cannot take {device} tensors"
        if missing := triton_obstacle():
            return missing
    return "" if dtype in KERNEL_DTYPES else f"the kernels cannot take {dtype}"


def choose(backend: str, x: Tensor, *others: Tensor | None) -> Route:
    """The kernels for these tensors. A named backend that cannot run is an error."""
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    if backend in ("padded", "reference"):
        return Route("reference", f'backend="{backend}" was asked for')
    device = x.device.type
    chosen = backend if backend != "auto" else AUTO_BACKENDS.get(device, "cpu")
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
