"""Launches attention, with one kernel for each pass. Grids and scalars depend on shapes alone."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...layout import TILE, PairLayout
from .. import options
from .backward import WINDOW_PAIRS, attention_backward
from .forward import attention_forward
from .table_gradient import BLOCK, add_rows, rows_of_pairs

# A window of pairs has at most this many scores.
WINDOW_SCORES = 1 << 27
# At most this many gradients of scores, over all layers, are buffered before they are summed.
MAX_BUFFERED_SCORES = 1 << 28
# A table of up to this many values stays in the cache, whatever its memory order.
_SMALL_TABLE = 1 << 20
_MIN_DOT_SIZE = 16  # along every axis of `tl.dot`
_SECTOR_BYTES = 32
_LONGEST_STRIDE = 2**30 // TILE  # offsets within a tile have 32 bits


class Pairs(NamedTuple):
    """The bias and the graphs as the kernels read them. All layers of a step share one."""

    ids: Tensor
    tiles: Tensor
    table: Tensor
    """[relations, heads], in row-major or column-major order."""
    distinct: bool
    factors: tuple[Tensor | None, Tensor | None]
    """The score factor and the weight factor, each None or with the table's shape and strides."""


def prepare(
    layout: PairLayout,
    table: Tensor,
    shared: bool = True,
    score_factor: Tensor | None = None,
    weight_factor: Tensor | None = None,
) -> Pairs:
    """Makes the table and the factors column-major, since a program reads the values of one head.

    A small table that is not `shared` by several layers is not worth that launch, and stays as it
    is.
    """
    by_rows = not shared and table.numel() <= _SMALL_TABLE and table.is_contiguous()

    def ordered(x: Any) -> Any:
        return None if x is None else x.contiguous() if by_rows else x.T.contiguous().T

    factors = ordered(score_factor), ordered(weight_factor)
    return Pairs(layout.ids.contiguous(), layout.tiles, ordered(table), layout.distinct, factors)


@functools.cache
def _compile_options(
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    head_dim: int,
    precision: str,
    has_factors: bool,
) -> dict[str, Any]:
    """The compile-time arguments that both kernels share. No graph's size affects them."""
    width = max(_MIN_DOT_SIZE, 1 << (head_dim - 1).bit_length())
    limit, narrow = options.all_registers(), width <= 32
    has_tf32 = torch.version.hip is None and (
        device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    )
    # A warp's matmul takes 16 rows, so two warps cover a tile. Wide heads need more registers.
    if dtype != torch.float32:
        warps = 2 if narrow else 4 if width <= 128 else 8
        if narrow and limit and not has_factors:
            limit = {"maxnreg": 168}  # the most at which an SM holds six programs
    elif narrow and has_tf32:
        warps, precision = 2, "split" if precision == "ieee" else precision
    else:
        warps = 8
    return {
        **limit,
        "HEADS": heads,
        "DIM": head_dim,
        "WIDTH": width,
        "PRECISION": precision,
        "num_warps": warps,
        "enable_fp_fusion": True,
        # Most graphs take one step of the loop, which leaves nothing to prefetch.
        "num_stages": 1,
    }


def _arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pairs: Pairs,
    seed: Tensor | None,
    dropout_p: float,
    scale: float,
) -> tuple[tuple[int], tuple[Any, ...], dict[str, Any]]:
    """The grid, the leading arguments of both kernels, and their compile-time arguments."""
    (_, heads, dim), dtype = q.shape, q.dtype
    ids, plan, table, _, factors = pairs
    # q, k and v may be strided slices of one fused projection.
    strides = q.stride()
    stride = strides[0]
    if not (stride, dim, 1) == strides == k.stride() == v.stride() or stride > _LONGEST_STRIDE:
        q, k, v, stride = q.contiguous(), k.contiguous(), v.contiguous(), heads * dim
    scaled = factors[0] is not None or factors[1] is not None
    biases = (plan, ids, table, *factors, table.shape[0], *table.stride())
    return (
        ((plan.shape[0] - 1) * heads,),
        (q, k, v, stride, *biases, seed, *options.dropout_arguments(dropout_p), scale),
        _compile_options(q.device, dtype, heads, dim, options.precision(dtype), scaled),
    )


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pairs: Pairs,
    seed: Tensor | None,
    dropout_p: float,
    scale: float,
    save: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output [tokens, heads, dim] and, with `save`, the softmax statistics [tokens, 2, heads].

    q, k and v are [tokens, heads, dim], on the current device.
    """
    tokens, heads, dim = q.shape
    out = q.new_empty(tokens, heads, dim)
    stats = q.new_empty(tokens, 2, heads, dtype=torch.float32) if save else None
    if tokens:
        grid, shared, constants = _arguments(q, k, v, pairs, seed, dropout_p, scale)
        attention_forward[grid](*shared, out, stats, **constants)
    return out, stats


class BiasGradient:
    """Accumulates the table's gradient over the backward pass of several layers.

    Each layer's gradients of the scores go to a buffer, and all are summed by relation at the end.
    If they would exceed `MAX_BUFFERED_SCORES`, they are summed more often: at worst once for each
    layer and window of pairs. The heads of each factor are further columns after the table's.
    """

    def __init__(self, pairs: Pairs, dtype: torch.dtype, layers: int) -> None:
        table, count = pairs.table, len(pairs.ids)
        columns = table.shape[1] * (1 + sum(factor is not None for factor in pairs.factors))
        window = min(count, WINDOW_PAIRS, WINDOW_SCORES // columns)
        window = max(-(-window // BLOCK), 1) * BLOCK
        slots = min(layers, MAX_BUFFERED_SCORES // (columns * window)) if count <= window else 1
        self._pairs = pairs
        self._scores = table.new_empty((max(slots, 1), columns, window), dtype=dtype)
        self._buffered = 0
        self._grad_table = table.new_zeros((len(table), columns), dtype=torch.float32)

    def windows(self) -> Iterator[tuple[Tensor, int, int]]:
        """For one layer: each [columns, window] buffer to fill, its first pair and its size."""
        slots, _, window = self._scores.shape
        for start in range(0, len(self._pairs.ids), window):
            yield self._scores[self._buffered], start, window
            self._buffered += 1
            if self._buffered == slots:
                self._reduce(start)

    def result(self) -> Tensor:
        """The gradients, side by side: [relations, columns], in fp32."""
        if self._buffered:
            self._reduce(0)
        return self._grad_table

    def _reduce(self, start: int) -> None:
        pairs, scores = self._pairs, self._scores
        slots, columns, window = scores.shape
        ids = pairs.ids[start : start + window]
        # One layer's values are only transposed, so keep their dtype if a row fills whole sectors.
        keeps_dtype = slots == 1 and columns * scores.element_size() % _SECTOR_BYTES == 0
        dtype = scores.dtype if keeps_dtype and not pairs.distinct else torch.float32
        rows = rows_of_pairs(scores, self._buffered, pairs.tiles, start, len(ids), dtype)
        self._buffered = 0
        if pairs.distinct:
            # A row receives one value, so the order cannot matter.
            self._grad_table.index_add_(0, ids.int(), rows)
        else:
            add_rows(rows, ids, self._grad_table)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pairs: Pairs,
    seed: Tensor | None,
    dropout_p: float,
    scale: float,
    out: Tensor,
    stats: Tensor,
    grad_out: Tensor,
    sums: BiasGradient | None,
    needs_qkv: bool = True,
) -> Tensor | None:
    """The gradients of q, k and v as [tokens, 3, heads, dim]. Those of the scores go to `sums`."""
    tokens, heads, dim = q.shape
    grad_qkv = q.new_empty((tokens, 3, heads, dim)) if needs_qkv else None
    if tokens:
        grid, shared, constants = _arguments(q, k, v, pairs, seed, dropout_p, scale)
        shared = (*shared, out, stats, grad_out.contiguous(), grad_qkv)
        for window in [(None, 0, 0)] if sums is None else sums.windows():
            attention_backward[grid](*shared, *window, **constants)
    return grad_qkv
