"""Tries each variant of a Triton kernel against plain PyTorch, once per device, before it is used.

Triton compiles for the user's GPU with the user's assembler, so no test of ours can vouch for the
result. A trial is a function in the operator's triton.py. It takes a `RandomInputs` and the variant
(dtypes, widths and flags), and returns the operator and small inputs for it.
"""

import operator
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..kernels.options import precision
from ..layout import PairLayout
from .trials import Trial, run_trial

_verdicts: dict[tuple[Any, ...], str] = {}
_warned: set[torch.device] = set()
_lock = threading.Lock()


def variant_of(operands: list[Tensor]) -> tuple[torch.dtype, int, bool]:
    """The first operand's dtype and width, and whether any operand needs a gradient."""
    grad = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    return operands[0].dtype, operands[0].shape[-1], grad


def pairs_variant(table: Tensor, layout: PairLayout | None) -> tuple[Any, ...]:
    """The arguments of `RandomInputs.pairs` after `heads`. No layout stands for a typical one."""
    ids, distinct = (torch.uint16, False) if layout is None else (layout.ids.dtype, layout.distinct)
    return table.dtype, ids, distinct, torch.is_grad_enabled() and table.requires_grad


def obstacle(backend: str, trial: Trial, device: torch.device, *variant: Any) -> str:
    """Says how the variant failed its trial, with one warning per device, or returns "".

    Only "auto" runs trials, since a backend that is asked for by name never falls back.
    """
    if backend != "auto":
        return ""
    if torch.compiler.is_compiling():
        variant = tuple([_constant(value) for value in variant])
    return _obstacle(trial, device, variant)


def _constant(value: Any) -> Any:
    """Makes the compiler specialise on a flag or a size that it holds as a symbol."""
    if isinstance(value, bool):
        return True if value else False
    return operator.index(value) if isinstance(value, int) else value


@torch.compiler.assume_constant_result
def _obstacle(trial: Trial, device: torch.device, variant: tuple[Any, ...]) -> str:
    reason = verdict(trial, device, *variant)
    if reason and device not in _warned:
        _warned.add(device)
        warnings.warn(f"{reason}; falling back to torch's slower kernels", stacklevel=2)
    return reason


def verdict(trial: Trial, device: torch.device, *variant: Any) -> str:
    """The cached result of `run_trial` for this variant and device."""
    key = (trial, device, variant, precision(torch.float32))
    if (known := _verdicts.get(key)) is not None:
        return known
    if device.type == "cuda":
        if not torch.cuda.is_available():  # the tensors are fake, and nothing will run
            return ""
        if torch.cuda.is_current_stream_capturing():
            return "Triton kernels cannot be first used in a CUDA graph capture (run a step first)"

    # A new thread has none of the caller's state: gradient mode, autocast, the hooks of
    # checkpointing, a default device, fake tensors or a compiler's tracing.
    with _lock, ThreadPoolExecutor(1) as pool:
        if key not in _verdicts:
            _verdicts[key] = pool.submit(run_trial, trial, device, variant).result()
    return _verdicts[key]
