"""Limits and compile options that the kernels share. This module does not import Triton."""

import functools

import torch

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")
# A LayerNorm's row must fit one program's registers.
MAX_NORM_WIDTH = 4096


@functools.lru_cache
def dropout_arguments(p: float) -> tuple[int, float]:
    """The threshold for `common.keep_mask`, and the scale of the elements that are not dropped."""
    return min(int(p * 2**31), 2**31 - 1), 1 / (1 - p) if p < 1 else 0.0


def precision(dtype: torch.dtype) -> str:
    """The `input_precision` of `tl.dot`: TF32 if torch's own matmuls may use it, and else IEEE."""
    if dtype != torch.float32 or torch.version.hip is not None:
        return "ieee"
    matmul = torch.backends.cuda.matmul
    chosen = getattr(matmul, "fp32_precision", None)
    return "tf32" if (matmul.allow_tf32 if chosen is None else chosen == "tf32") else "ieee"


def all_registers() -> dict[str, int]:
    """Without a stated limit, NVIDIA's assembler spills a little to fit one more block per core."""
    return {"maxnreg": 255} if torch.version.hip is None else {}
