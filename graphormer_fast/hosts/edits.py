"""Detects writes to a tensor's memory, by whatever means they are made.

Version counters miss writes through `.data` or NumPy, and inference tensors have none. So the
storage is marked copy-on-write, which torch clears whenever it hands out a writable pointer. With
no second owner, nothing is copied then.
"""

import weakref
from collections.abc import Hashable

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

_stamps: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


def has_values(x: Tensor) -> bool:
    return not (isinstance(x, FakeTensor) or x.is_meta)


def stamp(x: Tensor) -> Hashable:
    """Two stamps are equal only if both tensors had the same shape and elements when stamped."""
    if x.dtype is torch.bool and x.is_cpu and has_values(x):
        return x.shape, x.numpy().tobytes()  # masks are often made anew for each layer
    storage = x.untyped_storage()
    if not has_values(x):
        memory: Hashable = storage._cdata, x._version
    elif x.is_cpu and (not storage.resizable() or storage.is_shared()):
        # NumPy and other processes write unseen.
        return (
            x.shape,
            x.dtype,
            x.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes(),
        )
    elif not storage.resizable():
        return object()
    else:
        if not torch._C._is_cow_tensor(x) or storage not in _stamps:  # type: ignore[attr-defined]
            x.detach()._lazy_clone()
            _stamps[storage] = object()
        memory = _stamps[storage]
    strides = [step for step, length in zip(x.stride(), x.shape, strict=True) if length > 1]
    return memory, x.storage_offset(), x.shape, x.dtype, *strides


def lazy_copy(x: Tensor) -> Tensor:
    """A clone that costs nothing until either tensor is written."""
    if not (has_values(x) and x.untyped_storage().resizable()) or x.untyped_storage().is_shared():
        return x.clone()
    stamp(x)  # or the new mark would hide an earlier write
    return x._lazy_clone()
