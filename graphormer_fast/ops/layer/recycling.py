"""Hands the memory that one training step saved for its backward pass on to the next step.

malloc returns a large block to the operating system, which then has to clear it again in each step.
"""

import collections
import math
import weakref

import torch
from torch import Tensor

from ..._native import C

# The one spare block stays allocated for good, so it must not be huge.
_MAX_KEPT_BYTES = 256 << 20
_spare: collections.deque[Tensor] = collections.deque(maxlen=1)


def recycled_empty(*shape: int) -> Tensor:
    """An uninitialised fp32 tensor on the CPU. Its memory is used again once nothing refers to
    it."""
    count = math.prod(shape)
    try:
        block = _spare.pop()
    except IndexError:
        block = None
    if block is None or len(block) < count:
        block = torch.empty(count, dtype=torch.float32, device="cpu")
        C.ask_for_huge_pages(block.numpy())
    # The result's storage owns this array, which therefore outlives every view of the result.
    lease = block.numpy()[:count].reshape(shape)
    if block.nbytes <= _MAX_KEPT_BYTES:
        weakref.finalize(lease, _spare.append, block)
    return torch.from_numpy(lease)
