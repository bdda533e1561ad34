"""The Python state that a module's code reads. A trace is valid for as long as that is unchanged.

The state is all that the names in `Reads` reach from the module, its classes, closures and globals.
An object whose state Python cannot see, such as a clock or a random generator, is an obstacle.
"""

import collections
import contextlib
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..ops.description import PLAIN_TENSORS
from .arguments import SCALARS

_MISSING = object()
_IMMUTABLE = (*SCALARS, complex, bytes, range, slice, torch.Size, np.generic, types.CodeType)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
# The C types whose whole state is their items, their `__dict__` and the attributes in `_LINKS`.
_TRANSPARENT = {object, *_CONTAINERS, collections.OrderedDict, collections.defaultdict, partial}
_TRANSPARENT |= {types.SimpleNamespace, types.FunctionType, types.MethodType, property}
_TRANSPARENT |= {classmethod, staticmethod, type(...), type(NotImplemented)}
_LINKS = "__func__ __self__ __code__ __defaults__ __kwdefaults__ fget func args keywords".split()
_PURE_PACKAGES = frozenset(
    "abc builtins cmath collections functools itertools math numpy operator re torch types typing"
    " warnings".split()
)
_PARTS = ("_modules", "_parameters", "_buffers")
_MOST_ITEMS, _MOST_OBJECTS = 2_000, 50_000
_metadata = operator.attrgetter("shape", "dtype", "device")


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0].lstrip("_")


def _is_pure(item: Any) -> bool:
    """Whether this function or class of a C extension depends on its arguments alone."""
    home = str(getattr(item, "__module__", None) or type(item).__module__)
    if hasattr(item, "cache_info"):  # functools has cached a Python function
        return True
    return package_of(home) in _PURE_PACKAGES and not home.startswith("numpy.random")


def _native_base(kind: type) -> type:
    """The C type that holds an instance's data. It is immutable, or has a constructor in C."""
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & 1 << 8 or type(vars(base).get("__new__")) is types.BuiltinFunctionType
    )


@dataclass
class Reads:
    """The names that a run of a module's code used."""

    attributes: set[str] = field(default_factory=lambda: {*_PARTS, "forward"})
    global_names: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)
    """Namespaces with the names that were looked up in them, by each namespace's id."""
    written: set[str] = field(default_factory=set)
    """The attributes that it sets."""
    is_dynamic: bool = False
    """Whether the code computes names, as with `getattr`, so that any attribute may matter."""


class Snapshot:
    """The values that `reads` reaches from a module, as they are now."""

    def __init__(self, module: nn.Module, reads: Reads) -> None:
        self.module = module
        self.key: list[Any] = []
        """Equal for modules that compute the same function of their `tensors`."""
        self.tensors: list[Tensor] = []
        self.obstacle = ""
        """Why a change to this state might go unnoticed."""
        self._places: dict[Callable[..., Any], tuple[list[Any], list[Any]]] = {}
        self._sized: list[Any] = []
        self._lengths: list[int] = []
        self._queue: collections.deque[tuple[Any, str]] = collections.deque([(module, "self")])
        self._seen: dict[int, tuple[int, Any]] = {}
        self._names: set[str] = set()
        self._new_names: set[str] = set()
        self._is_dynamic = False
        self._searched = 0
        """So many of the namespaces have been searched for all of `_names`."""
        self._namespaces: list[tuple[Any, str, bool, set[str]]] = []
        self._globals: dict[int, set[str]] = collections.defaultdict(set)
        self._restorers: list[Callable[[], str]] = []
        self.extend(reads)

    def holds(self) -> bool:
        """Whether nothing has changed, apart from the values in tensors."""
        if list(map(len, self._sized)) != self._lengths:
            return False
        now = self._current()
        is_same = all(map(operator.is_, now, self._values)) or all(
            a is b or (type(a) is type(b) and type(a) in SCALARS and a == b)
            for a, b in zip(now, self._values, strict=True)
        )
        return is_same and list(map(_metadata, self.tensors)) == self._metadata

    def _current(self) -> list[Any]:
        """It runs in every call of a layer, so its loops are all in C."""
        found: list[Any] = []
        for read, (owners, keys) in self._places.items():
            found += map(read, owners, keys)
        return found

    def restore(self) -> str:
        """Undoes all writes since the snapshot. Returns the first place that had been written."""
        return next(filter(None, [restore() for restore in self._restorers]), "")

    def compact(self) -> "Snapshot":
        """Frees what only `extend` and `restore` need, such as copies of whole namespaces."""
        self._restorers, self._namespaces, self._seen = [], [], {}
        return self

    def extend(self, reads: Reads) -> None:
        """Takes in the names that `reads` has gained."""
        self._new_names |= (reads.attributes | reads.written) - self._names
        if reads.is_dynamic and not self._is_dynamic:
            self._is_dynamic, self._searched = True, 0
        for number, (namespace, names) in reads.global_names.items():
            for name in sorted(names - self._globals[number]):
                self._globals[number].add(name)
                self._track(dict.get, namespace, name, name)
                before = {name: namespace.get(name, _MISSING)}
                self._restorers.append(partial(_restore_keys, namespace, before, {name}, ""))
        while self._queue or self._new_names or self._searched < len(self._namespaces):
            while self._queue:
                self._visit(*self._queue.popleft())
            new_names, self._new_names = self._new_names - self._names, set()
            self._names |= new_names
            for at, (namespace, path, is_instance, done) in enumerate(self._namespaces):
                wanted = new_names if at < self._searched else self._names
                if at >= self._searched and is_instance and self._is_dynamic:
                    wanted = set(namespace)
                for name in sorted(
                    [x for x in wanted if x in namespace and x not in done], key=str
                ):
                    done.add(name)
                    self.key.append(name)
                    self._track(type(namespace).get, namespace, name, f"{path}.{name}")
            self._searched = len(self._namespaces)
        self._values, self._metadata = self._current(), list(map(_metadata, self.tensors))

    def _track(self, read: Callable[..., Any], owner: Any, key: Any, path: str | None) -> Any:
        """With a path, the state of `read(owner, key)` is tracked too."""
        owners, keys = self._places.setdefault(read, ([], []))
        owners.append(owner)
        keys.append(key)
        self._queue.extend([(read(owner, key), path)] if path else [])
        return read(owner, key)

    def _track_attribute(self, owner: Any, name: str, path: str) -> None:
        value = self._track(_attribute, owner, name, path)
        self._restorers.append(partial(_restore_attribute, owner, name, value, path))

    def _track_length(self, sized: Any) -> None:
        self._sized.append(sized)
        self._lengths.append(len(sized))

    def _open(self, owner: Any, path: str, is_instance: bool = False) -> None:
        """Tracks the named entries of `vars(owner)`. Its length stands for the missing names."""
        namespace = vars(owner)
        self._namespaces.append((namespace, path, is_instance, set()))
        self._track_length(namespace)
        target = owner if isinstance(owner, type) else namespace
        names = None if is_instance else self._names
        self._restorers.append(partial(_restore_keys, target, dict(namespace), names, f"{path}."))

    def _visit(self, value: Any, path: str) -> None:
        if isinstance(value, _IMMUTABLE) or value is _MISSING:
            self.key.append((type(value), value))
            if type(value) is str and self._is_dynamic:
                self._new_names.add(value)
        elif id(value) in self._seen:
            self.key.append(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            if len(self._seen) > _MOST_OBJECTS or not self._enter(value, path):
                self.obstacle = self.obstacle or f"uses {path}, whose state cannot be watched"

    def _enter(self, value: Any, path: str) -> bool:
        """Tracks an object's state, and returns whether that is all of it."""
        kind = type(value)
        self.key.append(value if isinstance(value, types.ModuleType | type) else kind)
        if isinstance(value, type):
            if issubclass(value, torch.autograd.Function):
                self.obstacle = f"calls {value.__name__}, whose backward pass a trace does not show"
            if _native_base(value) is value:
                return _is_pure(value)
            self._queue.extend((base, base.__name__) for base in value.__bases__)
            self._open(value, value.__name__)
        elif isinstance(value, types.ModuleType):
            self._open(value, path)
        elif package_of(kind.__module__) == package_of(__name__):
            pass  # a replacement, or lazy attention maps
        elif kind is types.FunctionType and package_of(value.__module__) == "torch":
            self.key.append(value)
        elif isinstance(value, Tensor):
            self.key.append(_metadata(value))
            self.tensors.append(value)
            self._open(value, path, True)
            return (
                kind in PLAIN_TENSORS and value.layout == torch.strided and not value.is_quantized
            )
        elif _native_base(kind) not in _TRANSPARENT:
            owner = getattr(value, "__self__", None) if callable(value) else None
            owner = None if getattr(value, "__module__", None) else owner
            if not isinstance(owner, types.ModuleType | None):  # a method, such as random.random
                self.key.append(getattr(value, "__name__", ""))
                self._queue.append((owner, path))
                return True
            self.key.append(id(value))
            if callable(value) or hasattr(kind, "__get__"):
                return _is_pure(value)
            return package_of(kind.__module__) in ("torch", "re", "types")
        else:
            self._enter_object(value, path)
            return not isinstance(value, _CONTAINERS) or self._enter_container(value, path)
        return True

    def _enter_object(self, value: Any, path: str) -> None:
        kind, base = type(value), _native_base(type(value))
        if kind is not base:
            self._track(getattr, value, "__class__", path)
        if hasattr(value, "__dict__") and kind is not collections.OrderedDict:
            self._track(getattr, value, "__dict__", None)
            self._open(value, path, True)
        slots = [x for each in kind.__mro__ for x in vars(each).get("__slots__", ())]
        for name in [*(x for x in slots if x[:2] != "__"), *(x for x in _LINKS if x in vars(base))]:
            self._track_attribute(value, name, f"{path}.{name}")
        if kind is types.FunctionType:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    self._track_attribute(cell, "cell_contents", name)

    def _enter_container(self, items: Any, path: str) -> bool:
        if len(items) > _MOST_ITEMS:
            return False
        self.key.append(len(items))
        if isinstance(items, dict | set | frozenset):
            self._queue.extend((key, path) for key in items)
        if isinstance(items, dict):
            owner, _, last = path.rpartition(".")
            for key in items:
                name = f"{owner}.{key}" if last in _PARTS else f"{path}[{key!r}]"
                self._track(dict.get, items, key, name)
            prefix = f"{owner}." if last in _PARTS else f"{path} at "
            self._restorers.append(partial(_restore_keys, items, dict(items), None, prefix))
        elif isinstance(items, tuple):
            self._queue.extend((item, f"{path}[{at}]") for at, item in enumerate(items))
            return True
        else:
            for at, item in enumerate(items):
                if isinstance(items, set | frozenset):
                    self._track(operator.contains, items, item, None)
                else:
                    self._track(operator.getitem, items, at, f"{path}[{at}]")
            self._restorers.append(partial(_restore_items, items, list(items), path))
        self._track_length(items)
        return True


def _attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, _MISSING)


def _restore_attribute(owner: Any, name: str, value: Any, path: str) -> str:
    if getattr(owner, name, _MISSING) is value:
        return ""
    delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
    return path


def _restore_keys(target: Any, before: dict[Any, Any], names: set[str] | None, prefix: str) -> str:
    """`target` is a dict or a class. With `names`, other keys may change as they like."""
    now: Any = vars(target) if isinstance(target, type) else target
    written = ""
    for key in [*before, *now] if names is None else names:
        if now.get(key, _MISSING) is not (value := before.get(key, _MISSING)):
            written = written or f"{prefix}{key}"
            if now is not target:
                _restore_attribute(target, key, value, "")
            elif value is _MISSING:
                del now[key]
            else:
                now[key] = value
    return written


def _restore_items(items: Any, before: list[Any], path: str) -> str:
    if len(items) == len(before) and all(map(operator.is_, items, before)):
        return ""
    items.clear()
    items.update(before) if isinstance(items, set) else items.extend(before)
    return path
