"""Packs linear layers into the layout of csrc/layer/packed.h, which states the integers' limits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import C

PRECISIONS = ("fp32", "bf16", "int8")
_DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "int16": torch.int16,
    "int8": torch.int8,
    "small_int8": torch.int8,
}


class Packed(NamedTuple):
    format: str
    words: Tensor
    """[outputs / PANEL, inputs / values per word, PANEL], int32."""
    bias: Tensor
    scale: Tensor | None = None
    """[outputs]: the value of an integer weight of 1."""
    sum: Tensor | None = None
    """[outputs]: the sum of each row's dequantised weights."""
    input_scale: Tensor | None = None
    """[inputs]: the factor by which each column was divided before it was quantised."""


def format_for(precision: str) -> str:
    """The weight format that implements a precision best on this processor.

    Without fast bf16 instructions, 16-bit integers are as small as bf16, faster and no less exact.
    Without VNNI, AVX2 is faster on int8 weights that are small enough to be summed in 16 bits.
    """
    if precision == "bf16":
        return "bf16" if C.linear_is_faster(C.PANEL, C.PANEL, "bf16") else "int16"
    if precision == "fp32" or C.has_dot_instruction("int8"):
        return precision
    return "small_int8" if C.active_isa().startswith("avx") else "int8"


def arithmetic(format: str) -> str:
    """Describes, for `explain`, how this processor runs matmuls in a format."""
    isa = C.active_isa()
    if format == "fp32":
        return f"fp32 matmuls on {isa}"
    values = {
        "bf16": "bf16 matmuls",
        "int16": "16-bit integer matmuls, for lack of fast bf16 instructions,",
        "int8": "8-bit integer matmuls",
        "small_int8": "8-bit integer matmuls, with weights of about 7 bits,",
    }[format]
    if C.has_dot_instruction(format):
        return f"{values} on AVX-512 {'BF16' if format == 'bf16' else 'VNNI'}"
    if not isa.startswith("avx"):
        return f"{values} widened on {isa}, which saves memory and no time"
    if format in ("bf16", "int8"):
        return f"{values} widened on avx2; freeze on this processor for more speed"
    return f"{values} on avx2 multiply-adds, without VNNI"


def pad(x: Tensor, *axes: int) -> Tensor:
    """Pads these axes with zeros to a multiple of the panel size."""
    extra = [-size % C.PANEL * (axis in axes) for axis, size in enumerate(x.shape)]
    return F.pad(x, [amount for count in reversed(extra) for amount in (0, count)])


def _unit(weight: Tensor, format: str) -> Tensor:
    """[outputs]: the smallest quantisation step that keeps each row within the format's limits."""
    if format == "int8":
        return weight.abs().amax(1) / 127
    if format == "int16":
        return torch.maximum(weight.abs().amax(1) / 32767, weight.norm(dim=1) / 46000)
    fours = weight.unflatten(1, (-1, 2, 2, 2))  # [outputs, pairs of words, word, half, byte]
    reach = (fours.abs().sum((2, 4)) + fours.sum((2, 4)).abs()) / 2
    return reach.amax((1, 2)) / 126  # rounding adds up to 2


def _divide(weight: Tensor, sizes: Tensor) -> Tensor:
    return torch.where(sizes == 0, 0, weight / sizes)


def _input_scale(weight: Tensor) -> Tensor:
    """[inputs]: each column's magnitude. It is moved from the weights to the inputs before both are
    quantised, so that a huge feature with tiny weights, as trained transformers have, does not cost
    the other features their precision."""
    sizes = weight.norm(dim=0)
    for _ in range(2):  # the first estimate lets large rows count for more
        rows = _divide(weight, sizes)
        sizes = sizes * _divide(rows, rows.norm(dim=1, keepdim=True)).norm(dim=0)
    return sizes


def pack(weight: Tensor, bias: Tensor | None, format: str) -> Packed:
    """Packs an fp32 `weight` [outputs, inputs] and its `bias` [outputs] in the given format."""
    weight = pad(weight, 0, 1)
    bias = weight.new_zeros(len(weight)) if bias is None else pad(bias, 0)
    scales: tuple[Tensor, ...] = ()
    if "int" in format:
        columns = _input_scale(weight)
        weight = _divide(weight, columns)
        unit = _unit(weight, format)
        weight = _divide(weight, unit[:, None]).round()
        scales = unit, weight.sum(1) * unit, columns
    values = weight.to(_DTYPES[format])
    words = values.contiguous().view(torch.int32).unflatten(0, (-1, C.PANEL)).transpose(1, 2)
    return Packed(format, words.clone(memory_format=torch.contiguous_format), bias, *scales)
