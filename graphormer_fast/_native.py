"""Loads the C++ extension on torch's OpenMP runtime, whether or not torch is imported yet."""

import ctypes
import importlib.util
import os
import sys
from pathlib import Path


def _load_torch_openmp() -> None:
    """Two OpenMP runtimes in one process fight for the cores, so torch's copy goes first."""
    torch = sys.modules.get("torch")
    spec = torch.__spec__ if torch else importlib.util.find_spec("torch")
    if spec is not None and spec.origin is not None:
        for library in (Path(spec.origin).parent / "lib").glob("libgomp*.so*"):
            ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)


_load_torch_openmp()
try:
    import graphormer_fast._C as C
except ModuleNotFoundError as error:
    raise ImportError(
        f"{Path(__file__).parent} has no compiled extension. In a source checkout, run "
        "`pip install -e .`, or import the installed package from another folder."
    ) from error

C.select_isa(os.environ.get("GRAPHORMER_FAST_ISA", ""))


def threads() -> int:
    """torch's thread count, or 0 for OpenMP's default in a program that has no torch."""
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else 0


def _spare_torch_a_hang() -> None:
    """Our threads are torch's too, and in a forked child it would wait for them forever."""
    if C.has_used_threads() and (torch := sys.modules.get("torch")):
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_spare_torch_a_hang)

__all__ = ["C", "threads"]
