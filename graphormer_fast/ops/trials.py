"""Compares an operator's Triton kernels with its reference on small inputs. See first_use.py."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..kernels.options import precision
from ..layout import PairLayout
from ..reference.compare import magnitude, relative_error

Trial = Callable[..., tuple[Any, Any]]

# A graph of one tile, one of two, and spare tokens.
_SIZES, _SPARE = (7, 35), 3
TOKENS = sum(_SIZES) + _SPARE
_PAIRS = sum(size * size for size in _SIZES)
_RELATIONS = 3

# A miscompiled kernel gives gross errors, and a false alarm would cost the user the kernels. So a
# result may err this many times as much as plain PyTorch's, plus a slack for the matmuls'
# precision.
_FACTOR = 4
_SLACK = {"ieee": 1e-4, "tf32": 1e-2}


class RandomInputs:
    """Draws random tensors for a device, without advancing torch's global generators."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)

    def floats(self, *shape: int, dtype: torch.dtype, grad: bool, std: float = 1.0) -> Tensor:
        x = torch.randn(shape, generator=self._generator) * std
        return x.to(self._device, dtype).requires_grad_(grad)

    def integers(self, end: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(end, shape, generator=self._generator).to(dtype).to(self._device)

    def seeds(self, drops: bool, *shape: int) -> Tensor | None:
        return self.integers(2**62, *shape) if drops else None

    def pairs(
        self, heads: int, dtype: torch.dtype, ids: torch.dtype, distinct: bool, grad: bool
    ) -> tuple[Tensor, PairLayout]:
        """A bias table [relations, heads], and a layout of `TOKENS` tokens."""
        drawn = torch.randint(_RELATIONS, (_PAIRS,), generator=self._generator).to(ids)
        pairs = _PAIRS + 2 * _SPARE
        layout = PairLayout.of(torch.tensor(_SIZES), drawn)
        layout = layout.with_spares(len(_SIZES), TOKENS, pairs, max(_SIZES))
        layout = pytree.tree_map_only(Tensor, lambda x: x.to(self._device), layout)
        table = self.floats(pairs if distinct else _RELATIONS, heads, dtype=dtype, grad=grad)
        return table, layout.per_pair() if distinct else layout


def run_trial(trial: Trial, device: torch.device, variant: tuple[Any, ...]) -> str:
    """Says how the kernels failed the trial, or returns "" if they passed."""
    name = f"the Triton kernels of {trial.__module__.split('.')[-2]}"
    try:
        with contextlib.ExitStack() as stack:
            # The caller may itself be autograd's thread for the device.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
                if mode := torch.cuda.get_sync_debug_mode():
                    torch.cuda.set_sync_debug_mode(0)
                    stack.callback(torch.cuda.set_sync_debug_mode, mode)
            wrong = _mismatch(*trial(RandomInputs(device), *variant))
    except torch.OutOfMemoryError:
        raise  # says nothing of the kernel
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        return f"{name} fail on {device}: {type(error).__name__}: {lines[-1]}"
    return wrong and f"{name} are wrong on {device}: {wrong}"


def _to_fp64(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.is_floating_point():
        return leaf.detach().double().requires_grad_(leaf.requires_grad)
    return torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf


def _results(op: Any, inputs: Any, route: str) -> list[Tensor]:
    """The output, and the gradient of each input that requires one."""
    wanted = [x for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor) and x.requires_grad]
    with torch.set_grad_enabled(bool(wanted)):
        out = op(inputs, route)
    # The same on every call, and exact in every dtype.
    grad_out = torch.randint(-8, 9, out.shape, generator=torch.Generator().manual_seed(1)) / 4
    gradients = torch.autograd.grad(out, wanted, grad_out.to(out)) if wanted else ()
    return [out, *gradients]


def _mismatch(op: Any, inputs: Any) -> str:
    found, plain = (_results(op, inputs, route) for route in ("triton", "reference"))
    exact = _results(op, pytree.tree_map(_to_fp64, inputs), "reference")
    # A gradient that is zero in theory, such as the key bias's, is judged by the others' magnitude.
    usual = sorted(map(magnitude, exact))[len(exact) // 2]

    def errors(results: list[Tensor]) -> list[float]:
        return [relative_error(x, truth, usual) for x, truth in zip(results, exact, strict=True)]

    allowed = _FACTOR * max(errors(plain)) + _SLACK[precision(torch.float32)]
    for index, error in enumerate(errors(found)):
        if not error <= allowed:
            return f"{'a gradient' if index else 'the result'} is off by {error:.1e}"
    return ""
