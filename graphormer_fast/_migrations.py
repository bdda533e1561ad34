"""Opens pickles of earlier releases, which name modules and classes that no longer exist.

Importing the package makes those modules importable. Each gives today's object for an old name.
"""

import functools
import sys
import warnings
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OLD_MODULES = {"sampler", "compat.acceleration", "compat.encoders", "frozen.hosts"} | {
    f"hosts.{name}"
    for name in "axes calls inline layers outer plans relations session swapping".split()
}
_OLD_TUPLES = {"Axis", "Nest", "Opaque", "Sample", "Signature", "Slot"}
_OLD_OBJECTS = {"Budget", "FastLayer", "FastPairs", "InlineBias", "Outer", "Settings"}


def _module(name: str) -> Any:
    return import_module(f".{name}", __package__)


def _new_encoder(host: Any, forward: None) -> Any:
    """The first form of an accelerated host stored only its encoder, which is accelerated anew."""

    def load(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = host
        self.__setstate__(state)
        try:
            _module("hosts.acceleration").accelerate(self)
        except (TypeError, ValueError) as error:
            warnings.warn(f"the loaded model runs its own code: {error}", stacklevel=2)

    return object.__new__(type(host.__name__, (host,), {"__setstate__": load}))


class _OldTuple(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_OldTuple":
        return super().__new__(cls, fields)


def _tree_spec(old: Any) -> tuple[Any, ...]:
    kind = type(old).__name__
    if kind == "Nest":
        return old[0], old[1], tuple(map(_tree_spec, old[2]))
    if kind == "Slot":
        return import_module("torch").Tensor, old[0]
    return (object, old[0].__name__) if kind == "Opaque" else (type(old), old)


def _signature(sample: Any) -> Any:
    (args, kwargs), axes, states, tensors = sample
    spec = tuple(name for name, _ in kwargs), *map(_tree_spec, [*args, *dict(kwargs).values()])
    axes, dtypes = tuple(tuple(map(tuple, x)) for x in axes), tuple(x.dtype for x in tensors)
    return _module("hosts.signature").Signature(spec, axes, states, (), dtypes)


class _OldObject:
    """A part of the second form of an accelerated host. It turns into today's, or is dropped."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        kind, replacement = type(self).__name__, _module("hosts.replacement")
        roles = {"FastLayer": "layer", "FastPairs": "pairs", "Outer": "caller"}
        if kind == "Settings":
            skipped = {name: f"it {reason}" for name, reason in state["left_alone"].items()}
            self.__class__ = replacement.Options
            self.__init__(state["backend"], skipped)
        elif kind in roles:
            options, sample = state["settings"], state.get("sample")
            options.freezer = options.freezer or state.get("make_runner")
            role = "inline" if state.get("inline") else roles[kind]
            self.__class__ = replacement.Replacement.roles[role]
            self.__init__(options, state["name"], sample and _signature(sample))


@functools.cache
def _find(name: str) -> Any:
    if name in _OLD_TUPLES | _OLD_OBJECTS:
        return type(name, (_OldTuple if name in _OLD_TUPLES else _OldObject,), {})
    match name:
        case "BudgetBatchSampler":
            return _module("data.sampler").BudgetBatchSampler
        case "new_module":
            return _module("hosts.replacement").new_module
        case "_Packer":
            return _module("frozen.host_layers").Freezer
        case "_new_encoder":
            return _new_encoder
        case "fairseq_forward" | "transformers_forward":
            return None
    raise AttributeError(name)


class _OldModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        package, _dot, old = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and old in _OLD_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _find


sys.meta_path.append(_OldModules())
