"""The error measure for every comparison of a fast path with plain PyTorch.

Tensors are compared in fp64 on the CPU. Equal infinities, as in a masked bias, count as exact. A
NaN gives a NaN error, so test for `error <= limit` and never for `error > limit`.
"""

import torch
from torch import Tensor


def _fp64(x: Tensor) -> Tensor:
    return x.detach().cpu().double()


def _rms(x: Tensor) -> float:
    return float(x.norm()) / max(x.numel(), 1) ** 0.5


def _error(found: Tensor, exact: Tensor) -> float:
    if found.shape != exact.shape:
        raise ValueError(f"cannot compare shape {list(found.shape)} with {list(exact.shape)}")
    found, exact = _fp64(found), _fp64(exact)
    return _rms(torch.where(found == exact, 0, found - exact))


def _ratio(error: float, scale: float) -> float:
    return error / scale if scale else error and error * float("inf")


def magnitude(x: Tensor) -> float:
    """The root mean square of a tensor, with its non-finite elements taken as zero."""
    return _rms(_fp64(x).nan_to_num(0, 0, 0))


def relative_error(found: Tensor, exact: Tensor, min_magnitude: float = 0.0) -> float:
    """The root mean square of `found - exact`, over the magnitude of `exact`.

    Give `min_magnitude` where `exact` may be zero in theory, as the key bias's gradient is.
    """
    return _ratio(_error(found, exact), max(magnitude(exact), min_magnitude))


def error_ratio(
    found: Tensor, plain: Tensor, exact: Tensor, dtype: torch.dtype, always_allowed: float = 0.0
) -> float:
    """The error of `found` over the allowed error. A ratio above 1, or NaN, is a mismatch.

    `plain` is plain PyTorch's result in `dtype`, and `exact` its result in fp64. `found` may err
    twice as much as `plain`. That counts as at least one rounding to `dtype`, since a small result
    can be exact by luck. A relative error below `always_allowed` passes regardless.
    """
    least = max(torch.finfo(dtype).eps, always_allowed) * magnitude(exact)
    return _ratio(_error(found, exact), max(2 * _error(plain, exact), least))
