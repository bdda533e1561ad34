"""Attention as torch operators, with their shape and gradient rules."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .backends import kernels


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    ids: Tensor,
    sizes: Tensor,
    seed: Tensor | None,
    dropout_p: float,
    scale: float,
    distinct_ids: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The output, and the softmax's statistics [tokens, 2, heads] for the backward pass."""
    return kernels(backend).forward(q, k, v, table, ids, sizes, seed, dropout_p, scale)


def _backward(backend: str, *arguments: Any) -> list[Tensor]:
    """The gradients that are needed, of q, k, v and the table, in that order."""
    return kernels(backend).backward(*arguments)


attention_op = torch.library.custom_op("graphormer_fast::attention", _forward, mutates_args=())
backward_op = torch.library.custom_op(
    "graphormer_fast::attention_backward",
    _backward,
    mutates_args=(),
    schema="(str backend, Tensor q, Tensor k, Tensor v, Tensor table, Tensor ids, Tensor sizes, "
    "Tensor? seed, Tensor out, Tensor stats, Tensor d_out, float dropout_p, float scale, "
    "bool distinct_ids, bool needs_qkv, bool needs_table) -> Tensor[]",
)


@attention_op.register_fake
def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[0], 2, q.shape[1]), dtype=torch.float32)


@backward_op.register_fake
def _backward_shapes(
    backend: str, q: Tensor, k: Tensor, v: Tensor, table: Tensor, *rest: Any
) -> list[Tensor]:
    needs_qkv, needs_table = rest[-2:]
    return [x.new_empty(x.shape) for x in [q, k, v] * needs_qkv + [table] * needs_table]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, dropout_p, scale, distinct_ids, ctx.backend = inputs
    ctx.settings = (dropout_p, scale, distinct_ids)
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, d_out: Tensor, run: Any) -> tuple[Tensor | None, ...]:
    needs_qkv, needs_table = any(ctx.needs_input_grad[:3]), ctx.needs_input_grad[3]
    found = run(ctx.backend, *ctx.saved_tensors, d_out, *ctx.settings, needs_qkv, needs_table)
    d_qkv = found[:3] if needs_qkv else [None] * 3
    return *d_qkv, found[-1] if needs_table else None, *[None] * 7


attention_op.register_autograd(
    lambda ctx, d_out, _: _gradients(ctx, d_out, backward_op), setup_context=_save
)


class _EagerAttention(torch.autograd.Function):
    """The operator's rules without the dispatcher, which costs as much as a small kernel."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, d_out, _backward)


def run_attention(*inputs: Any) -> Tensor:
    """Takes the operator's arguments, and returns its first result."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(inputs[0]) is not Tensor:
        return attention_op(*inputs)[0]
    return (_EagerAttention.apply if torch.is_grad_enabled() else _forward)(*inputs)[0]
