"""Which kernels run for which tensors."""

import importlib.util
import os
import warnings
from types import ModuleType

import torch

from . import cpu

BACKENDS = ("auto", "cpu", "triton", "reference")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_warned: set[str] = set()


def _obstacle(backend: str, device: str, dtype: torch.dtype) -> str | None:
    """Why these kernels cannot take such tensors."""
    if backend == "cpu" and device != "cpu":
        return f"the CPU kernels cannot take {device} tensors"
    if backend == "triton":
        if device != "cuda" and not (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
            return f"the Triton kernels cannot take {device} tensors"
        if not _HAS_TRITON:
            return "Triton is not installed"
    if dtype not in KERNEL_DTYPES:
        return f"the kernels cannot take {dtype}"
    return None


@torch.compiler.assume_constant_result
def choose(backend: str, device: str, dtype: torch.dtype) -> str:
    """Resolves "auto". A named backend that cannot run is an error, never a fallback."""
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    if backend == "reference":
        return backend
    chosen = backend if backend != "auto" else "triton" if device == "cuda" else "cpu"
    obstacle = _obstacle(chosen, device, dtype)
    if obstacle is None:
        return chosen
    if backend != "auto":
        raise ValueError(f"backend={backend!r} cannot run: {obstacle}")
    if obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(f"attention runs in plain PyTorch, which is slow: {obstacle}", stacklevel=4)
    return "reference"


def kernels(backend: str) -> ModuleType:
    """The module with this backend's `forward` and `backward`."""
    if backend == "cpu":
        return cpu
    from ..kernels import launch

    return launch
