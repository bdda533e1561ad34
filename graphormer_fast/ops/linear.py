"""A linear layer on [rows, inputs], in C++ where that beats torch's BLAS."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import C
from .arrays import array, empty
from .chooser import autocast_dtype, choose
from .description import LinearWeights, OpaqueModule
from .op import Op


class Linear(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None


def _shapes(inputs: Linear, save: bool) -> list[Tensor]:
    return [empty(inputs.x, inputs.x.shape[0], inputs.weight.shape[0])]


def _forward(inputs: Linear, save: bool) -> list[Tensor]:
    outputs = _shapes(inputs, save)
    C.linear_forward(
        x=array(inputs.x),
        weight=array(inputs.weight),
        bias=array(inputs.bias),
        out=outputs[0].numpy(),
        threads=torch.get_num_threads(),
    )
    return outputs


def _backward(
    inputs: Linear, outputs: Sequence[Tensor], grad_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    found = {name: empty(getattr(inputs, name)) for name in needs}
    C.linear_backward(
        x=array(inputs.x),
        weight=array(inputs.weight),
        grad_out=array(grad_out),
        grad_x=array(found.get("x")),
        grad_weight=array(found.get("weight")),
        grad_bias=array(found.get("bias")),
        threads=torch.get_num_threads(),
    )
    return found


LINEAR = Op(
    "linear",
    Linear,
    reference=lambda inputs: F.linear(inputs.x, inputs.weight, inputs.bias),
    shapes=_shapes,
)
LINEAR.register("cpu", _forward, _backward)


@torch.compiler.assume_constant_result
def linear_is_faster(inputs: int, outputs: int, format: str = "fp32") -> bool:
    """Whether the C++ matmul beats torch's for a weight of [outputs, inputs]."""
    return C.linear_is_faster(inputs, outputs, format)


def _takes_kernel(backend: str, x: Tensor, weight: Tensor) -> bool:
    if choose(backend, x).name != "cpu" or autocast_dtype("cpu"):
        return False
    if not (x.dtype is weight.dtype is torch.float32 and weight.is_cpu):
        return False
    outputs, inputs = map(operator.index, weight.shape)  # constants, also for the compiler
    if x.dim() != 2 or x.shape[0] == 0:
        return False
    return linear_is_faster(inputs, outputs)


def linear(part: LinearWeights | OpaqueModule, x: Tensor, backend: str) -> Tensor:
    if isinstance(part, OpaqueModule):
        return part.module(x)
    route = "cpu" if _takes_kernel(backend, x, part.weight) else "reference"
    return LINEAR(Linear(x, part.weight, part.bias), route)
