"""Loads the C++ extension on torch's OpenMP runtime, whether or not torch is imported yet."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

try:
    import graphormer_fast._C as C
except ModuleNotFoundError as error:
    raise ImportError(
        f"{Path(__file__).parent} has no compiled extension. In a source checkout, run "
        "`pip install -e .`, or import the installed package from another folder."
    ) from error


def _openmp_libraries() -> Iterator[str]:
    """Candidate paths of torch's OpenMP runtime, best first. A second one would compete for
    cores."""
    torch = sys.modules.get("torch")
    if extension := getattr(sys.modules.get("torch._C"), "__file__", None):
        yield extension  # except on Windows, a look-up goes on into what a library links to
    spec = torch.__spec__ if torch else importlib.util.find_spec("torch")
    package = [Path(spec.origin).parent] if spec and spec.origin else []
    wheel = [folder for root in package for folder in (root / "lib", root.with_name("torch.libs"))]
    conda = [Path(sys.prefix, "lib"), Path(sys.prefix, "Library", "bin")]
    for folder in wheel + conda:
        for name in ("libgomp*.so.1*", "libomp.dylib", "libiomp5md.dll"):
            yield from map(str, sorted(folder.glob(name)))
    yield "libgomp.so.1"


def _attach_openmp(path: str) -> bool:
    try:
        library = ctypes.CDLL(path)
    except OSError:
        return False
    return C.attach_openmp(
        lambda name: ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0
    )


# The library that gave the extension its threads. Without one, it has a single thread.
OPENMP = next(filter(_attach_openmp, _openmp_libraries()), None)
C.select_isa(os.environ.get("GRAPHORMER_FAST_ISA", ""))


def threads() -> int:
    """torch's thread count, or 0 for OpenMP's default in a program that has no torch."""
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else 0


def _use_one_thread_after_fork() -> None:
    """We share torch's OpenMP threads. Once they have run, torch would hang in a forked child."""
    if C.has_used_threads() and (torch := sys.modules.get("torch")):
        torch.set_num_threads(1)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_use_one_thread_after_fork)

__all__ = ["OPENMP", "C", "threads"]
