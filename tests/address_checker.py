"""Follows every load and store of a kernel in Triton's interpreter, which checks none itself."""

import contextlib
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

# A pointer's unused top bits name the argument that it came from. An access is thus judged by its
# own tensor, even where another one lies next to it or between its rows.
_TAG_SHIFT = np.uint64(56)
_ADDRESS_BITS = np.uint64(2**56 - 1)


class _Launch:
    """The tensors of one launch, and the places that each of its programs reads and writes."""

    def __init__(self, kernel):
        self.kernel, self.tensors, self.reads, self.writes = kernel, [], [], []

    def tag(self, x, pointer):
        extent = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        is_element = torch.zeros(max(extent, 0), dtype=torch.bool)
        is_element.as_strided(x.shape, x.stride()).fill_(True)
        self.tensors.append((x, np.flatnonzero(is_element) * x.element_size() + x.data_ptr()))
        pointer.handle.data += np.uint64(len(self.tensors) - 1) << _TAG_SHIFT

    def access(self, pointers, mask, log):
        """Checks the unmasked addresses before they are used. Returns the pointers without tags."""
        plain = interpreter.TensorHandle(pointers.data & _ADDRESS_BITS, pointers.dtype)
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            x, elements = self.tensors[used[0] >> _TAG_SHIFT]
            addresses = (used & _ADDRESS_BITS).astype(np.int64)
            outside = addresses[~np.isin(addresses, elements)]
            assert not outside.size, (
                f"{self.kernel} is out of bounds at offset "
                f"{(outside[0] - x.data_ptr()) // x.element_size()} of a {list(x.shape)} tensor"
            )
            builder = interpreter.interpreter_builder
            program = np.ravel_multi_index(builder.grid_idx, builder.grid_dim)
            log.append(np.stack([addresses, np.full_like(addresses, program)]))
        return plain

    def check_races(self):
        if not self.writes:
            return
        places, programs = np.concatenate(self.writes, 1)
        places, first, inverse = np.unique(places, return_index=True, return_inverse=True)
        writer = programs[first]
        assert (programs == writer[inverse]).all(), f"two programs of {self.kernel} write one place"
        for read, readers in self.reads:
            nearest = np.searchsorted(places, read).clip(max=len(places) - 1)
            races = (places[nearest] == read) & (writer[nearest] != readers)
            assert not races.any(), f"a program of {self.kernel} reads what another one writes"


@contextlib.contextmanager
def check_addresses(flag_setters=()):
    """Fails on an access outside its tensor, and on a race between the programs of a launch.

    The kernels named in `flag_setters` may write one place twice, but only ever the value 1.
    Yields the set of the names of the kernels that ran.
    """
    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    execute, convert = executor.__call__, interpreter._implicit_cvt
    load, store = builder.create_masked_load, builder.create_masked_store
    names, launch = set(), None

    def checked_launch(self, *arguments, **options):
        nonlocal launch
        launch = _Launch(self.fn.__name__)
        execute(self, *arguments, **options)
        if launch.kernel not in flag_setters:
            launch.check_races()
        names.add(launch.kernel)

    def tagged(argument):
        converted = convert(argument)
        if torch.is_tensor(argument):
            launch.tag(argument, converted)
        return converted

    def checked_load(self, pointers, mask, *rest):
        return load(self, launch.access(pointers, mask, launch.reads), mask, *rest)

    def checked_store(self, pointers, values, mask, *rest):
        assert launch.kernel not in flag_setters or (values.data == 1).all()
        return store(self, launch.access(pointers, mask, launch.writes), values, mask, *rest)

    with (
        mock.patch.object(executor, "__call__", checked_launch),
        mock.patch.object(interpreter, "_implicit_cvt", tagged),
        mock.patch.object(builder, "create_masked_load", checked_load),
        mock.patch.object(builder, "create_masked_store", checked_store),
    ):
        yield names
