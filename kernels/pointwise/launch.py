"""Launches the kernels of rowwise.py, on contiguous tensors of the current device."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..options import all_registers, dropout_arguments
from . import rowwise

_TILE = 2048  # elements per program and step
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}
# Backward programs: two for each core of a large GPU, and each leaves one row of partial sums.
_MAX_PROGRAMS = 256
_MIN_ROWS = 4


class Dropout(NamedTuple):
    """A dropout as the kernels take it. Without a seed, nothing is dropped."""

    seed: Tensor | None
    threshold: int
    keep_scale: float

    @staticmethod
    def of(seed: Tensor | None, p: float) -> "Dropout":
        return Dropout(seed if p else None, *dropout_arguments(p))


NO_DROPOUT = Dropout.of(None, 0.0)


@functools.cache
def _whole_rows(width: int) -> tuple[int, int]:
    """The shape of a tile that holds whole rows, as LayerNorm needs."""
    columns = 1 << (width - 1).bit_length()
    return max(_TILE // columns, 1), columns


@functools.cache
def _elementwise_tile(width: int) -> tuple[int, int]:
    """The shape of a tile for an elementwise kernel."""
    return _whole_rows(min(width, 128))


def new_partials(like: Tensor, columns: int) -> Tensor:
    """[programs, columns]: room for the partial sums of backward kernels on `len(like)` rows."""
    programs = min(like.shape[0] // _MIN_ROWS + 1, _MAX_PROGRAMS)
    return like.new_empty((programs, columns), dtype=torch.float32)


def add_norm(
    residual: Tensor,
    branch: Tensor | None,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    epsilon: float,
    dropout: Dropout,
    pre: bool,
    stream: Tensor,
    operand: Tensor | None,
    save: bool,
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Fills `stream` and `operand`, both [rows, width]. With `save` and a LayerNorm, returns the
    normalised rows and their inverse standard deviations.

    With `pre` and no branch, `stream` only gives the shape, and is not written.
    """
    rows, width = stream.shape
    saved: tuple[Tensor, Tensor] | tuple[None, None] = None, None
    if save and norm_weight is not None:
        exact = torch.float32
        saved = torch.empty_like(stream, dtype=exact), stream.new_empty(rows, dtype=exact)
    step, columns = _whole_rows(width)
    tensors = (residual, branch, bias, norm_weight, norm_bias, epsilon, stream, operand, *saved)
    rowwise.add_norm_forward[(-(-rows // step),)](
        *tensors, rows, *dropout, pre, width, step, columns, **_OPTIONS
    )
    return saved


def add_norm_backward(
    grad_stream: Tensor,
    grad_operand: Tensor | None,
    norm_weight: Tensor | None,
    normalized: Tensor | None,
    inverse_std: Tensor | None,
    dropout: Dropout,
    pre: bool,
    branch_dtype: torch.dtype,
    partials: Tensor,
    first_column: int,
) -> tuple[Tensor, Tensor]:
    """The gradients of the residual and the branch, which may be the same tensor.

    Fills 3 * width columns of `partials`, for `bias`, `norm_weight` and `norm_bias`.
    """
    rows, width = grad_stream.shape
    grad_residual, grad_branch = torch.empty_like(grad_stream), None
    if dropout.seed is not None or branch_dtype is not grad_stream.dtype:
        grad_branch = torch.empty_like(grad_stream, dtype=branch_dtype)
    programs, pitch = partials.shape
    tensors = (
        grad_stream,
        grad_operand,
        norm_weight,
        normalized,
        inverse_std,
        grad_residual,
        grad_branch,
        partials,
    )
    options = _OPTIONS | all_registers()
    rowwise.add_norm_backward[(programs,)](
        *tensors, pitch, first_column, rows, *dropout, pre, width, *_whole_rows(width), **options
    )
    return grad_residual, grad_residual if grad_branch is None else grad_branch


def activate(x: Tensor, bias: Tensor | None, activation: str, dropout: Dropout) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    step, columns = _elementwise_tile(width)
    rowwise.activate_forward[-(-rows // step), -(-width // columns)](
        x, bias, out, rows, *dropout, activation, width, step, columns, **_OPTIONS
    )
    return out


def activate_backward(
    x: Tensor,
    bias: Tensor | None,
    activation: str,
    dropout: Dropout,
    grad_out: Tensor,
    partials: Tensor | None = None,
    first_column: int = 0,
) -> Tensor:
    """The gradient of x, [rows, width]. Fills `width` columns of `partials`, for the bias."""
    rows, width = x.shape
    grad_x = torch.empty_like(x)
    step, columns = _elementwise_tile(width)
    programs, pitch = (-(-rows // step), 0) if partials is None else partials.shape
    rowwise.activate_backward[programs, -(-width // columns)](
        x,
        bias,
        grad_out,
        grad_x,
        partials,
        pitch,
        first_column,
        rows,
        *dropout,
        activation,
        width,
        step,
        columns,
        **_OPTIONS,
    )
    return grad_x
