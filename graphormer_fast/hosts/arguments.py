"""Splits a call to a host's module, or its result, into tensors and everything else."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.device)

TreeSpec = tuple[Any, ...]
"""A nested value without its tensors. It is `(Tensor, index)`, `(type, scalar)`,
`(object, type name)` for anything opaque, or `(container type, keys or None, item specs)`."""


class Unsupported(Exception):
    """Why the host's own code must run. The text continues a sentence about a module."""

    def __init__(self, reason: str, part: str = "", remedy: str = "") -> None:
        super().__init__(reason)
        self.part, self.remedy = part, remedy

    def copy(self) -> "Unsupported":
        """Without a traceback, which would keep its frames' tensors alive."""
        return type(self)(str(self), self.part, self.remedy)

    def about(self, name: str) -> str:
        """The whole sentence, for the module of this name."""
        return f"{'.'.join(filter(None, (name, self.part))) or 'the model'} {self}"


class NoGain(Unsupported):
    """The host's own code is as fast for this call, so the user is not warned."""


def flatten(value: Any, tensors: list[Tensor], in_batch: bool = False) -> TreeSpec:
    """Appends the tensors in `value` to `tensors`, each once, and returns the rest.

    A batch's counts and names differ from call to call, so inside a batch they are opaque.
    """
    if isinstance(value, Tensor):
        for index, known in enumerate(tensors):
            if known is value:
                return Tensor, index
        tensors.append(value)
        return Tensor, len(tensors) - 1
    if isinstance(value, SCALARS):
        if not in_batch or value is None or isinstance(value, bool):
            return type(value), value
    elif isinstance(value, tuple | list):
        if not in_batch or any(isinstance(item, Tensor) for item in value):
            return type(value), None, tuple([flatten(x, tensors, in_batch) for x in value])
    else:
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        if any(isinstance(item, Tensor) for item in fields.values()):
            items = tuple([flatten(item, tensors, True) for item in fields.values()])
            return type(value), tuple(fields), items
    return object, type(value).__name__


def unflatten(spec: TreeSpec, tensors: Sequence[Any]) -> Any:
    """The inverse of `flatten`, with other tensors."""
    kind = spec[0]
    if len(spec) == 2:
        return (
            tensors[spec[1]] if kind is Tensor else _Opaque(spec[1]) if kind is object else spec[1]
        )
    items = [unflatten(item, tensors) for item in spec[2]]
    if spec[1] is None:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    whole = kind.__new__(kind)
    fields = whole if isinstance(whole, dict) else vars(whole)
    for name, item in zip(spec[1], items, strict=True):
        fields[name] = item
    return whole


def flatten_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[TreeSpec, list[Tensor]]:
    tensors: list[Tensor] = []
    return (tuple(kwargs), *[flatten(x, tensors) for x in (*args, *kwargs.values())]), tensors


def unflatten_call(spec: TreeSpec, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    names, values = spec[0], [unflatten(item, tensors) for item in spec[1:]]
    positional = len(values) - len(names)
    return values[:positional], dict(zip(names, values[positional:], strict=True))


def is_opaque(spec: TreeSpec) -> bool:
    """Whether `unflatten` would lose a part of the value."""
    return spec[0] is object if len(spec) == 2 else any(map(is_opaque, spec[2]))


class _Opaque:
    """Takes the place of an argument that is not traced. Code that uses it is unsupported."""

    def __init__(self, type_name: str) -> None:
        self._type_name = type_name

    def _refuse(self, *_: Any) -> Any:
        raise Unsupported(f"uses a {self._type_name} that it is given")

    __getattr__ = __setitem__ = __getitem__ = __iter__ = __call__ = __bool__ = __len__ = _refuse
    __eq__ = __index__ = __float__ = _refuse
