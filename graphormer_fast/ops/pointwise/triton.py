"""The pointwise operators in Triton, for a layer that runs step by step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.options import MAX_NORM_WIDTH
from .. import first_use
from ..chooser import KERNEL_DTYPES
from ..description import Norm
from ..trials import TOKENS, RandomInputs
from .definition import ADD_NORM, GELU, AddNorm, Gelu


def _add_norm(inputs: AddNorm, save: bool) -> list[Tensor]:
    from ...kernels.pointwise import launch

    residual, branch = inputs.residual.contiguous(), inputs.branch.contiguous()
    weight, bias = (x if x is None else x.contiguous() for x in (inputs.weight, inputs.bias))
    (out,) = ADD_NORM.shapes(inputs, False)
    operands = (
        residual,
        branch,
        None,
        weight,
        bias,
        inputs.eps,
        launch.Dropout.of(inputs.seed, inputs.dropout),
    )
    with torch.cuda.device_of(out):
        saved = launch.add_norm(*operands, pre=False, stream=out, operand=None, save=save)
    return [out, *(x for x in saved if x is not None)]


def _add_norm_backward(
    inputs: AddNorm, outputs: Sequence[Any], grad_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    from ...kernels.pointwise import launch

    weight = None if inputs.weight is None else inputs.weight.contiguous()
    normalized, inverse_std = outputs[1:] or (None, None)
    partials = launch.new_partials(grad_out, 3 * grad_out.shape[1])
    found = {}
    with torch.cuda.device_of(grad_out):
        found["residual"], found["branch"] = launch.add_norm_backward(
            grad_out.contiguous(),
            None,
            weight,
            normalized,
            inverse_std,
            launch.Dropout.of(inputs.seed, inputs.dropout),
            False,
            inputs.branch.dtype,
            partials,
            0,
        )
    if needs & {"weight", "bias"}:
        _, found["weight"], found["bias"] = partials.sum(0).chunk(3)
    return {name: found[name].to(getattr(inputs, name).dtype) for name in needs}


def _gelu(inputs: Gelu, save: bool) -> list[Tensor]:
    from ...kernels.pointwise import launch

    with torch.cuda.device_of(inputs.x):
        return [
            launch.activate(
                inputs.x.contiguous(), None, "gelu", launch.Dropout.of(inputs.seed, inputs.dropout)
            )
        ]


def _gelu_backward(
    inputs: Gelu, outputs: Sequence[Any], grad_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    from ...kernels.pointwise import launch

    x, grad_out = inputs.x.contiguous(), grad_out.contiguous()
    with torch.cuda.device_of(x):
        return {
            "x": launch.activate_backward(
                x, None, "gelu", launch.Dropout.of(inputs.seed, inputs.dropout), grad_out
            )
        }


ADD_NORM.register("triton", _add_norm, _add_norm_backward)
GELU.register("triton", _gelu, _gelu_backward)


def add_norm_obstacle(
    backend: str, residual: Tensor, branch: Tensor, norm: Norm | None, drops: bool
) -> str:
    """Says why the kernels cannot take these inputs, or returns ""."""
    width, vectors = residual.shape[-1], () if norm is None else (norm.weight, norm.bias)
    if residual.dim() != 2 or width > MAX_NORM_WIDTH:
        return f"Triton's LayerNorm takes rows of up to {MAX_NORM_WIDTH} values"
    for x in vectors:
        if x.shape != (width,) or x.device != residual.device or x.dtype not in KERNEL_DTYPES:
            return "the norm differs in shape, dtype or device"
    others = [branch, *vectors]
    variant = (*first_use.variant_of([residual, *others]), drops, *[x.dtype for x in others])
    return first_use.obstacle(backend, add_norm_trial, residual.device, *variant)


def gelu_obstacle(backend: str, x: Tensor, drops: bool) -> str:
    if x.dim() != 2:
        return "Triton's GELU takes [rows, width]"
    return first_use.obstacle(backend, gelu_trial, x.device, *first_use.variant_of([x]), drops)


def add_norm_trial(
    source: RandomInputs,
    dtype: torch.dtype,
    width: int,
    grad: bool,
    drops: bool,
    *others: torch.dtype,
) -> tuple[Any, AddNorm]:
    """`others` are the branch's dtype, and those of the norm's weight and bias, if any."""
    residual, branch = (
        source.floats(TOKENS, width, dtype=x, grad=grad) for x in (dtype, others[0])
    )
    weight, bias = [source.floats(width, dtype=x, grad=grad) for x in others[1:]] or (None, None)
    return ADD_NORM, AddNorm(
        residual, branch, weight, bias, 1e-5, source.seeds(drops), 0.25 * drops
    )


def gelu_trial(
    source: RandomInputs, dtype: torch.dtype, width: int, grad: bool, drops: bool
) -> tuple[Any, Gelu]:
    x = source.floats(TOKENS, width, dtype=dtype, grad=grad)
    return GELU, Gelu(x, source.seeds(drops), 0.25 * drops)
