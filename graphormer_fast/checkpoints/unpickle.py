"""Opens `torch.save` files without running or importing anything that they name.

fairseq's files pickle argparse, omegaconf and fairseq objects. Here each becomes an inert record
of its state. `weights_only=True` can take the same records as safe globals, but it still refuses
a filled subclass of dict (such as omegaconf's cache) and pickle protocol 4, and torch cannot list
the globals of a file from before 1.6. Its list of safe globals is also shared by all threads.
"""

import collections
import pickle
import types
import zipfile
from pathlib import Path
from typing import Any

import torch

_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


class _Record:
    """Stands in for an object of any class, and records what pickle passes to it."""

    origin = ""
    """The module and name of the class that was pickled."""
    state: Any = None
    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "_Record":
        return _Record(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.arguments += ((key, value),)

    def extend(self, values: Any) -> None:
        self.arguments += tuple(values)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Pickle can set attributes on what it is given, so it gets nothing shared and mutable.
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch._utils" and name in _REBUILDERS:
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return type("Record", (_Record,), {"origin": f"{module}.{name}"})


def load_inert(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")
    restricted = types.SimpleNamespace(
        __name__="restricted",
        Unpickler=_Unpickler,
        load=lambda file, **options: _Unpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)


def unwrap(value: Any) -> Any:
    """The dict behind a Namespace or an omegaconf container, or the value in an omegaconf node."""
    while isinstance(value, _Record):
        state = value.state
        if isinstance(state, dict):
            value = state.get("_content", state.get("_val", state))
        else:
            value = value.arguments[0] if len(value.arguments) == 1 else None  # an enum member
    return value
