"""Converts tensors to the NumPy arrays that the C++ kernels take, which compute in fp32."""

from typing import Any

import torch
from torch import Tensor


def array(x: Tensor | None) -> Any:
    """A contiguous fp32 array. It shares the tensor's memory if that has this form already."""
    if x is None:
        return None
    return (x if x.dtype is torch.float32 else x.float()).contiguous().numpy(force=True)


def empty(like: Tensor, *shape: int) -> Tensor:
    """An fp32 output, by default of `like`'s shape."""
    return like.new_empty(shape or like.shape, dtype=torch.float32)


def dropout_options(dropout: float, seed: Tensor | None) -> dict[str, Any]:
    """The keyword arguments that all C++ kernels with a dropout share."""
    seed_bits = 0 if seed is None else int(seed)
    return {"dropout": dropout, "seed": seed_bits, "threads": torch.get_num_threads()}
