"""The steps between a layer's matmuls: bias, dropout, residual, LayerNorm and activation.

Tensors are contiguous [rows, width], each in its own dtype, and the arithmetic is fp32. For the
gradients of biases and LayerNorm weights, each backward program writes a partial sum into its row
of `partials`. The caller adds those rows in a fixed order, which atomics would not have.
"""

import triton
import triton.language as tl

from ..common import cast, keep_mask
from ..launching import cache_launches

_ANY_SIZE = ["rows", "threshold", "first_column", "pitch"]
_jit = triton.jit(do_not_specialize=_ANY_SIZE, do_not_specialize_on_alignment=["seed"])

SQRT_HALF = tl.constexpr(0.7071067811865476)
INVERSE_SQRT_2PI = tl.constexpr(0.3989422804014327)
# GELU's tanh form is x * sigmoid(LINEAR * x + CUBIC * x^3).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _tile(tokens: tl.tensor, columns: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    offsets = tokens.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return offsets, (tokens[:, None] < rows) & (columns[None, :] < WIDTH)


@triton.jit
def _load(x: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x + offsets, inside, 0.0).to(tl.float32)


@triton.jit
def _store(x: tl.tensor, offsets: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    tl.store(x + offsets, cast(values, x.dtype.element_ty), inside)


@triton.jit
def _vector(x: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return _load(x, columns, columns < WIDTH)[None, :]


@triton.jit
def _drop(
    x: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
) -> tl.tensor:
    """Dropout with the mask of attention's head 0, where a column counts as a key."""
    if seed is not None:
        kept = keep_mask(seed, tokens, tl.zeros([], tl.int32), columns, threshold)
        x *= tl.where(kept, keep_scale, 0.0)
    return x


@cache_launches
@_jit
def add_norm_forward(
    residual: tl.tensor,
    branch: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    epsilon: tl.tensor,
    stream: tl.tensor,
    operand: tl.tensor,
    normalized: tl.tensor,
    inverse_std: tl.tensor,
    rows: tl.int32,
    seed: tl.tensor,
    threshold: tl.int32,
    keep_scale: tl.tensor,
    PRE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`operand` = LayerNorm(residual + dropout(branch + bias)). `stream` receives the same, or with
    PRE the sum before the LayerNorm."""
    tokens, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    offsets, inside = _tile(tokens, columns, rows, WIDTH)
    x = _load(residual, offsets, inside)
    if branch is not None:
        added = _load(branch, offsets, inside)
        if bias is not None:
            added += _vector(bias, columns, WIDTH)
        x += _drop(added, tokens, columns, seed, threshold, keep_scale)
        if PRE:
            _store(stream, offsets, x, inside)
    if norm_weight is not None:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
        scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)
        x *= scale[:, None]
        if normalized is not None:
            _store(normalized, offsets, x, inside)
            tl.store(inverse_std + tokens, scale, tokens < rows)
        x = x * _vector(norm_weight, columns, WIDTH) + _vector(norm_bias, columns, WIDTH)
    if not PRE:
        _store(stream, offsets, x, inside)
    if operand is not None:
        _store(operand, offsets, x, inside)


@cache_launches
@_jit
def add_norm_backward(
    grad_stream: tl.tensor,
    grad_operand: tl.tensor,
    norm_weight: tl.tensor,
    normalized: tl.tensor,
    inverse_std: tl.tensor,
    grad_residual: tl.tensor,
    grad_branch: tl.tensor,
    partials: tl.tensor,
    pitch: tl.int32,
    first_column: tl.int32,
    rows: tl.int32,
    seed: tl.tensor,
    threshold: tl.int32,
    keep_scale: tl.tensor,
    PRE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The partial sums are the gradients of `bias`, `norm_weight` and `norm_bias`, side by side."""
    columns = tl.arange(0, COLUMNS)
    grad_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad_norm_weight, grad_norm_bias = grad_bias, grad_bias
    first = tl.program_id(0) * ROWS
    while first < rows:
        tokens = first + tl.arange(0, ROWS)
        offsets, inside = _tile(tokens, columns, rows, WIDTH)
        d = tl.zeros([ROWS, COLUMNS], tl.float32)
        if not PRE:
            d += _load(grad_stream, offsets, inside)
        if grad_operand is not None:
            d += _load(grad_operand, offsets, inside)
        if norm_weight is not None:
            x = _load(normalized, offsets, inside)
            grad_norm_weight += d * x
            grad_norm_bias += d
            d *= _vector(norm_weight, columns, WIDTH)
            d -= (tl.sum(d, 1)[:, None] + x * tl.sum(d * x, 1)[:, None]) / WIDTH
            d *= tl.load(inverse_std + tokens, tokens < rows, 0.0)[:, None]
        if PRE:
            d += _load(grad_stream, offsets, inside)
        _store(grad_residual, offsets, d, inside)
        d = _drop(d, tokens, columns, seed, threshold, keep_scale)
        if grad_branch is not None:
            _store(grad_branch, offsets, d, inside)
        grad_bias += d
        first += tl.num_programs(0) * ROWS
    partials += tl.program_id(0) * pitch + first_column + columns
    tl.store(partials, tl.sum(grad_bias, 0), columns < WIDTH)
    tl.store(partials + WIDTH, tl.sum(grad_norm_weight, 0), columns < WIDTH)
    tl.store(partials + 2 * WIDTH, tl.sum(grad_norm_bias, 0), columns < WIDTH)


@triton.jit
def _gate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Every activation has the form x * gate(x). Returns the gate and its derivative."""
    if ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * SQRT_HALF)
        slope = INVERSE_SQRT_2PI * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":
        gate = tl.sigmoid(x * (LINEAR + CUBIC * x * x))
        slope = gate * (1.0 - gate) * (LINEAR + 3.0 * CUBIC * x * x)
    elif ACTIVATION == "silu":
        gate = tl.sigmoid(x)
        slope = gate * (1.0 - gate)
    else:
        tl.static_assert(ACTIVATION == "relu")
        gate = tl.where(x > 0.0, 1.0, 0.0)
        slope = tl.zeros_like(x)
    return gate, slope


@cache_launches
@_jit
def activate_forward(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    seed: tl.tensor,
    threshold: tl.int32,
    keep_scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out` = dropout(activation(x + bias))."""
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offsets, inside = _tile(tokens, columns, rows, WIDTH)
    values = _load(x, offsets, inside)
    if bias is not None:
        values += _vector(bias, columns, WIDTH)
    gate, _ = _gate(values, ACTIVATION)
    _store(out, offsets, _drop(values * gate, tokens, columns, seed, threshold, keep_scale), inside)


@cache_launches
@_jit
def activate_backward(
    x: tl.tensor,
    bias: tl.tensor,
    grad_out: tl.tensor,
    grad_x: tl.tensor,
    partials: tl.tensor,
    pitch: tl.int32,
    first_column: tl.int32,
    rows: tl.int32,
    seed: tl.tensor,
    threshold: tl.int32,
    keep_scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The partial sums are the gradient of `bias`."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    grad_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    first = tl.program_id(0) * ROWS
    while first < rows:
        tokens = first + tl.arange(0, ROWS)
        offsets, inside = _tile(tokens, columns, rows, WIDTH)
        values = _load(x, offsets, inside)
        if bias is not None:
            values += _vector(bias, columns, WIDTH)
        gate, slope = _gate(values, ACTIVATION)
        d = _drop(_load(grad_out, offsets, inside), tokens, columns, seed, threshold, keep_scale)
        d *= gate + values * slope
        _store(grad_x, offsets, d, inside)
        grad_bias += d
        first += tl.num_programs(0) * ROWS
    if partials is not None:
        partials += tl.program_id(0) * pitch + first_column
        tl.store(partials + columns, tl.sum(grad_bias, 0), columns < WIDTH)
