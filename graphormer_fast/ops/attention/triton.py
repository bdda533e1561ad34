"""Attention in the Triton kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...layout import PairLayout
from .. import first_use
from ..op import Op
from ..trials import TOKENS, RandomInputs
from .definition import ATTENTION, TABLES, Attention


@functools.cache
def _launcher() -> Any:
    """Imported on first use, since Triton may be missing. The cache saves microseconds per call."""
    from ...kernels.attention import launch

    return launch


def _operands(inputs: Attention) -> tuple[Any, ...]:
    """The leading arguments of the launcher's `forward` and `backward`."""
    q, k, v, table, layout, seed, dropout, scale, *factors = inputs
    return q, k, v, _launcher().prepare(layout, table, False, *factors), seed, dropout, scale


def _forward(inputs: Attention, save: bool) -> Sequence[Tensor]:
    with torch.cuda.device_of(inputs.q):
        out, stats = _launcher().forward(*_operands(inputs), save)
    return [out] if stats is None else [out, stats]


def _backward(
    inputs: Attention, outputs: Sequence[Tensor], grad_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    launch, q, found = _launcher(), inputs.q, {}
    with torch.cuda.device_of(q):
        operands = _operands(inputs)
        sums = None if needs.isdisjoint(TABLES) else launch.BiasGradient(operands[3], q.dtype, 1)
        grad_qkv = launch.backward(*operands, *outputs, grad_out, sums, not needs.isdisjoint("qkv"))
        if sums is not None:
            given = [name for name in TABLES if getattr(inputs, name) is not None]
            for name, gradient in zip(given, sums.result().split(q.shape[1], 1), strict=True):
                found[name] = gradient.to(getattr(inputs, name).dtype)
    return found if grad_qkv is None else found | dict(zip("qkv", grad_qkv.unbind(1), strict=True))


ATTENTION.register("triton", _forward, _backward)


def obstacle(
    backend: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    layout: PairLayout | None,
    drops: bool,
    factors: tuple[Tensor | None, Tensor | None],
) -> str:
    """Says why the kernels cannot take these inputs, or returns ""."""
    if backend != "auto":
        return ""
    grad = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    pairs = first_use.pairs_variant(table, layout)
    dtypes = [None if x is None else x.dtype for x in factors]
    learned = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in factors)
    variant = q.dtype, *q.shape[1:], drops, grad, *dtypes, learned, *pairs
    return first_use.obstacle(backend, trial, q.device, *variant)


def trial(
    source: RandomInputs,
    dtype: torch.dtype,
    heads: int,
    dim: int,
    drops: bool,
    grad: bool,
    score_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    factor_grad: bool,
    *pairs: Any,
) -> tuple[Op[Attention], Attention]:
    q, k, v = (source.floats(TOKENS, heads, dim, dtype=dtype, grad=grad) for _ in range(3))
    table, layout = source.pairs(heads, *pairs)
    seed = source.seeds(drops)
    factors = [
        None if kind is None else source.floats(*table.shape, dtype=kind, grad=factor_grad)
        for kind in (score_dtype, weight_dtype)
    ]
    return ATTENTION, Attention(q, k, v, table, layout, seed, 0.25 * drops, dim**-0.5, *factors)
