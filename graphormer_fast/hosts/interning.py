"""Numbers the distinct rows of a matrix, on its own device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import C
from .edits import has_values

_ODD = 0x1E3779B97F4A7C15


def intern_on_device(rows: Tensor, most: int | None = None) -> tuple[Tensor, Tensor]:
    """Sorts one hash per row, which is much faster than sorting rows.

    Neighbours are then compared in full, so a collision only costs a spare id. Waits for the
    device to count the ids, unless `most` bounds them.
    """
    factors = torch.arange(1, rows.shape[1] + 1, device=rows.device) * _ODD
    order = (rows * ((factors ^ (factors >> 29)) * _ODD | 1)).sum(1).argsort(stable=True)
    ordered = rows.index_select(0, order)
    ranks = F.pad((ordered[1:] != ordered[:-1]).any(1).cumsum(0), (1, 0))
    if most is None:
        most = int(ranks[-1]) + 1 if has_values(rows) else rows.shape[0]
    elif most < rows.shape[0]:
        torch._assert_async(ranks[-1] < most, "the batch's sizes miss some of its pairs")
    ids = torch.empty_like(ranks).scatter_(0, order, ranks)
    return ids.int(), order.new_zeros(most).scatter_(0, ranks, order)


def check_ids(rows: Tensor, ids: Tensor, most: int) -> Tensor:
    """A row of each of `most` ids that were made beforehand. It fails on the device, without
    synchronizing, if two different rows share an id."""
    places = torch.arange(len(ids), device=ids.device)
    first = places.new_zeros(most).scatter_(0, ids.long(), places)
    torch._assert_async(
        rows.index_select(0, first).index_select(0, ids).eq(rows).all(),
        "the batch's pairs were edited after collation; drop its relation_ids and sizes",
    )
    return first


def intern(rows: Tensor, most: int | None = None) -> tuple[Tensor, Tensor]:
    """For [count, width] of int64: an int32 id per row that only equal rows share, and a row of
    each id."""
    if not (rows.is_cpu and has_values(rows)):
        return intern_on_device(rows, most)
    ids, first = C.intern_rows(rows.contiguous().numpy(), torch.get_num_threads())
    return torch.from_numpy(ids), torch.from_numpy(first)


def as_keys(x: Tensor, axes: int) -> Tensor:
    """Integers in place of all but the first `axes` axes, equal only where the values are equal.

    The CPU makes one number of them, which is faster than copying them. A GPU would need a sort.
    """
    if x.is_floating_point():
        x = x.detach().double().view(torch.int64)
    rows = x.reshape(x.shape[:axes].numel(), -1)
    if rows.shape[1] > 1 and rows.is_cpu and has_values(rows):
        rows = intern(rows.long())[0]
    return rows.view(*x.shape[:axes], -1)
