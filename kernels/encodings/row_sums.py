"""The gradient of embedding lookups, in three launches, in a fixed order and without atomics.

A program owns a few rows of the tables, and multiplies their one-hot matrix with the gradients. A
batch uses few of the rows, so a first kernel marks which lookups concern which program.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import cast, loop_bound
from ..launching import cache_launches
from ..options import all_registers

_OWNED = 16  # table rows per program
_COLUMNS = 32
_STEP = 32
_MARKS = 1024
_OPTIONS = {"num_stages": 2, "enable_fp_fusion": True}


@cache_launches
@triton.jit(do_not_specialize=["items", "lookups"])
def mark_rows(
    rows: tl.tensor,
    marks: tl.tensor,
    items: tl.int32,
    lookups: tl.int32,
    OWNED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Sets `marks` [programs, 1 + lookups] where a lookup hits a program's rows. Column 0 says
    whether any lookup does. All writers store 1, so their order does not matter."""
    lookup, places = tl.program_id(1), tl.program_id(0) * STEP + tl.arange(0, STEP)
    found = tl.load(rows + lookup.to(tl.int64) * items + places, places < items, -1)
    marks += found // OWNED * (1 + lookups)
    tl.store(marks, 1, found >= 0)
    tl.store(marks + 1 + lookup, 1, found >= 0)


@triton.jit
def _sum_lookups(
    values: tl.tensor,
    rows: tl.tensor,
    factors: tl.tensor,
    marks: tl.tensor,
    items: tl.tensor,
    lookups: tl.tensor,
    owned: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([owned.shape[0], columns.shape[1]], tl.float32)
    # One row can receive every item, so the sum is compensated (Kahan summation).
    lost = total
    for lookup in range(0, loop_bound(lookups)):
        if tl.load(marks + lookup) != 0:
            for first in range(0, loop_bound(items), STEP):
                places = first + tl.arange(0, STEP)
                inside, entries = places < items, lookup * items.to(tl.int64) + places
                one_hot = (tl.load(rows + entries, inside, -1)[None, :] == owned).to(tl.float32)
                if factors is not None:
                    one_hot *= tl.load(factors + entries, inside, 0.0)[None, :]
                offsets = places.to(tl.int64)[:, None] * WIDTH + columns
                tile = tl.load(values + offsets, inside[:, None] & (columns < WIDTH), 0.0)
                part = tl.dot(one_hot, tile.to(tl.float32), lost, input_precision="ieee")
                grown = total + part
                lost = part - (grown - total)
                total = grown
    return total


@cache_launches
@triton.jit(do_not_specialize=["items", "lookups", "table_rows"])
def sum_marked_rows(
    values: tl.tensor,
    rows: tl.tensor,
    factors: tl.tensor,
    marks: tl.tensor,
    out: tl.tensor,
    items: tl.int32,
    lookups: tl.int32,
    table_rows: tl.int32,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    owned = tl.program_id(0).to(tl.int64) * OWNED + tl.arange(0, OWNED)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    out += owned * WIDTH + columns
    exists = (owned < table_rows) & (columns < WIDTH)
    marks += tl.program_id(0) * (1 + lookups)
    if tl.load(marks) == 0:
        tl.store(out, 0.0, exists)
    else:
        total = _sum_lookups(
            values, rows, factors, marks + 1, items, lookups, owned, columns, WIDTH, STEP
        )
        tl.store(out, cast(total, out.dtype.element_ty), exists)


def sum_by_row(
    values: Tensor, rows: Tensor, factors: Tensor | None, table_rows: int, dtype: torch.dtype
) -> Tensor:
    """[table_rows, width]: out[rows[lookup, item]] += factors[lookup, item] * values[item].

    `rows` is int32, and -1 skips a lookup. A value that is not finite spreads to its column in all
    rows that share a program with a row in use.
    """
    (lookups, items), width = rows.shape, values.shape[1]
    programs = -(-table_rows // _OWNED)
    marks = rows.new_zeros((programs, 1 + lookups))
    out = values.new_empty((table_rows, width), dtype=dtype)
    mark_rows[-(-items // _MARKS), lookups](rows, marks, items, lookups, _OWNED, _MARKS, **_OPTIONS)
    tensors = (values.contiguous(), rows, factors, marks, out)
    options = _OPTIONS | all_registers()
    sum_marked_rows[programs, -(-width // _COLUMNS)](
        *tensors, items, lookups, table_rows, width, _OWNED, _COLUMNS, _STEP, **options
    )
    return out
