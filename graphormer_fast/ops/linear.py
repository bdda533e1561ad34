"""Linear layers that share one input, in one C++ call where that beats torch's BLAS."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .._native import C
from .fusion import array, fusable, optional_array, plain_parameters


def _forward(x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    """`parameters` are each layer's weight and bias in turn."""
    weights, biases = parameters[::2], parameters[1::2]
    rows = x.shape[0]
    outs = tuple([x.new_empty(rows, weight.shape[0]) for weight in weights])
    C.linear_forward(
        array(x),
        list(map(array, weights)),
        list(map(optional_array, biases)),
        [out.numpy() for out in outs],
        torch.get_num_threads(),
    )
    return outs


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        return _forward(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = tuple(
            x.new_empty(x.shape) if needed else None
            for x, needed in zip(inputs, ctx.needs_input_grad, strict=True)
        )
        buffers = list(map(optional_array, gradients))
        C.linear_backward(
            array(inputs[0]),
            list(map(array, inputs[1::2])),
            list(map(array, d_outs)),
            buffers[0],
            buffers[1::2],
            buffers[2::2],
            torch.get_num_threads(),
        )
        return gradients


def kernel_parameters(modules: Sequence[Any]) -> list[Tensor | None] | None:
    """Each layer's weight and bias in turn, if the kernels should take them all."""
    parameters: list[Tensor | None] = []
    for module in modules:
        pair = plain_parameters(module, nn.Linear)
        if pair is None or not C.linear_is_faster(*pair[0].shape):
            return None
        parameters += pair
    return parameters


def linears(modules: Sequence[Any], x: Tensor, backend: str) -> Sequence[Tensor]:
    """`[module(x) for module in modules]`. Wrapped or hooked layers run as they are."""
    if fusable(backend, x) and x.shape[0] and not torch.is_autocast_enabled("cpu"):
        if parameters := kernel_parameters(modules):
            return (_Linears.apply if torch.is_grad_enabled() else _forward)(x, *parameters)
    return [module(x) for module in modules]
