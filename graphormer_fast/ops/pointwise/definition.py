"""The pointwise operators: their inputs, output shapes and reference implementations."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...reference.dropout import drop_rows
from ..arrays import empty
from ..op import Op


class AddNorm(NamedTuple):
    """`LayerNorm(residual + dropout(branch))`, or the sum alone if `weight` is None."""

    residual: Tensor
    branch: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    seed: Tensor | None
    dropout: float


def result_dtype(inputs: AddNorm) -> torch.dtype:
    return torch.promote_types(inputs.residual.dtype, inputs.branch.dtype)


def _add_norm(i: AddNorm) -> Tensor:
    x = i.residual + drop_rows(i.branch, i.seed, i.dropout)
    if i.weight is None or i.bias is None:
        return x
    if i.weight.dtype is x.dtype:
        return F.layer_norm(x, i.weight.shape, i.weight, i.bias, i.eps)
    # Autocast may have mixed the dtypes, and a second derivative is taken without it.
    exact = torch.promote_types(x.dtype, i.weight.dtype)
    weight, bias = i.weight.to(exact), i.bias.to(exact)
    return F.layer_norm(x.to(exact), weight.shape, weight, bias, i.eps).to(x.dtype)


def saved_by_norm(inputs: AddNorm, save: bool) -> list[Tensor]:
    """What a LayerNorm saves: the normalised rows, and their inverse standard deviations."""
    x = inputs.residual
    return [empty(x), empty(x, x.shape[0])] if save and inputs.weight is not None else []


def _shapes(inputs: AddNorm, save: bool) -> list[Tensor]:
    x = inputs.residual
    return [x.new_empty(x.shape, dtype=result_dtype(inputs)), *saved_by_norm(inputs, save)]


class Gelu(NamedTuple):
    """`dropout(gelu(x))`"""

    x: Tensor
    seed: Tensor | None
    dropout: float


ADD_NORM = Op("add_norm", AddNorm, reference=_add_norm, shapes=_shapes)
GELU = Op(
    "gelu",
    Gelu,
    reference=lambda inputs: drop_rows(F.gelu(inputs.x), inputs.seed, inputs.dropout),
    shapes=lambda inputs, save: [inputs.x.new_empty(inputs.x.shape)],
)
