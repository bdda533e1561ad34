"""Finds the names that a module's code uses, by following one run of it line by line."""

import collections
import contextlib
import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from .arguments import Unsupported
from .state import Reads, Snapshot, package_of

MOVE_OUT = "A replaced module's code does not run in every call, so move that to its caller"

_DYNAMIC_LOOKUPS = frozenset("getattr hasattr vars __dict__ attrgetter".split())
_SIDE_EFFECTS = frozenset("print open input eval exec globals breakpoint".split())
# One trace serves calls with and without gradients.
_AUTOGRAD_STATE = frozenset("requires_grad grad_fn is_grad_enabled is_inference".split())
_MODES = ("__torch_function__", "__torch_dispatch__")


@functools.lru_cache(1024)
def _names_by_line(code: CodeType) -> dict[int | None, dict[str, set[str]]]:
    """For each line, its globals, its imports, the attributes that it sets, and all others."""
    line_at = {at: line for start, end, line in code.co_lines() for at in range(start, end)}
    found: dict[Any, Any] = collections.defaultdict(lambda: collections.defaultdict(set))
    for step in dis.get_instructions(code):
        if isinstance(step.argval, str) and step.opcode in (*dis.hasname, *dis.hasconst):
            kinds = ("GLOBAL", "IMPORT_NAME", "STORE_ATTR")
            kind = next((x for x in kinds if x in step.opname), "other")
            found[line_at.get(step.offset)][kind].add(step.argval)
    return found


class _Watcher:
    def __init__(self, module: nn.Module, reads: Reads, root: FrameType) -> None:
        self._root = root
        self.reads, self.snapshot = reads, Snapshot(module, reads)
        self.refusal: Unsupported | None = None
        self._lines: set[tuple[CodeType, int]] = set()

    def _refuse(self, reason: str, remedy: str = "") -> None:
        """The host's own `except` clauses may swallow the error, so it is kept too."""
        self.refusal = Unsupported(reason, remedy=remedy)
        raise self.refusal

    def on_call(self, frame: FrameType, *_: Any) -> Any:
        """Follows the host's code, the libraries that it calls, and `torch.nn`."""
        home, package = frame.f_globals.get("__name__", ""), _package(frame)
        if package in ("torch", package_of(__name__)) and not home.startswith("torch.nn."):
            return None
        # Code that torch's internals or the import system run is none of the host's business.
        caller: Any = frame.f_back
        is_library = package in sys.stdlib_module_names
        if is_library and (caller.f_trace is None or _package(caller) == "torch"):
            return None
        while caller and caller is not self._root and caller.f_trace is None:
            if _package(caller) in sys.stdlib_module_names or caller.f_code.co_name in _MODES:
                return None
            caller = caller.f_back
        self.reads.attributes.add(frame.f_code.co_name)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and (frame.f_code, frame.f_lineno) not in self._lines:
            self._lines.add((frame.f_code, frame.f_lineno))
            self._read(frame, _names_by_line(frame.f_code)[frame.f_lineno])
        return self._on_line

    def _read(self, frame: FrameType, names: dict[str, set[str]]) -> None:
        reads = self.reads
        reads.attributes |= names["other"]
        reads.written |= names["STORE_ATTR"]
        for space, kind in ((frame.f_globals, "GLOBAL"), (sys.modules, "IMPORT_NAME")):
            reads.global_names.setdefault(id(space), (space, set()))[1].update(names[kind])
        if _package(frame) != "torch":
            reads.is_dynamic |= bool((names["GLOBAL"] | names["other"]) & _DYNAMIC_LOOKUPS)
            for name in (names["GLOBAL"] & _SIDE_EFFECTS) - frame.f_globals.keys():
                self._refuse(f"calls {name}", MOVE_OUT)
            for name in names["other"] & _AUTOGRAD_STATE:
                self._refuse(f"reads {name}, so it may compute otherwise without gradients")
        with torch._C.DisableTorchFunction():  # or each look at a tensor would enter the modes
            self.snapshot.extend(reads)
        if self.snapshot.obstacle:
            self._refuse(self.snapshot.obstacle)


def _package(frame: FrameType) -> str:
    return package_of(frame.f_globals.get("__name__"))


@contextlib.contextmanager
def watch(module: nn.Module, reads: Reads) -> Iterator[Snapshot]:
    """Adds to `reads` what the code inside uses. Refuses it, and undoes that, if it writes state.

    It replaces this thread's trace function, so use a thread that no debugger follows.
    """
    watcher = _Watcher(module, reads, sys._getframe(2))  # the frame of the `with` statement
    sys.settrace(watcher.on_call)
    try:
        yield watcher.snapshot
    finally:
        sys.settrace(None)
        written = watcher.snapshot.restore()
        if watcher.refusal:
            raise watcher.refusal
    if written:
        raise Unsupported(f"stores {written} in every call", remedy=MOVE_OUT)
