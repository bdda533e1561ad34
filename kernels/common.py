"""Device functions that the kernels share."""

from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _same(bound: tl.tensor) -> tl.tensor:
    return bound


def _as_integer(bound: Any) -> int:
    """The interpreter of Triton 3.6 cannot pass its own scalars to `range`."""
    return int(bound.handle.data.item() if hasattr(bound, "handle") else bound)


loop_bound = _as_integer if INTERPRETED.value else _same


@triton.jit
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Casts fp32 to `dtype`, to nearest even. The interpreter's own cast to bf16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b in fp32. The interpreter would multiply bf16's bit patterns."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    return (x ^ (x >> 15)) * 0x735A2D97


@triton.jit
def _counter(n: tl.tensor) -> tl.tensor:
    return n.to(tl.uint32) * 0x9E3779B9


@triton.jit
def keep_mask(
    seed: tl.tensor, tokens: tl.tensor, head: tl.tensor, keys: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """[tokens, keys]: True where dropout keeps an element, as in reference/dropout.py."""
    bits = tl.load(seed)
    low, high = bits.to(tl.uint32), (bits >> 32).to(tl.uint32)
    streams = _mix(_mix(low + _counter(tokens)) ^ _mix(high + _counter(head)))
    return (_mix(streams[:, None] + _counter(keys)[None, :]) >> 1).to(tl.int32) >= threshold
