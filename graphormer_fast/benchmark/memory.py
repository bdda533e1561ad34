"""How much memory a call takes, and how much there is."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .case import Unavailable


def _proc_bytes(file: str, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc", file).read_text())[0]) * 1024


def peak_bytes(call: Callable[[], Any], device: torch.device) -> int | None:
    """The most memory that the call adds. None where the system cannot tell."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # freed memory that is still resident would hide the call
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _proc_bytes("self/status", "VmRSS")
    except (OSError, AttributeError, IndexError):
        return None
    call()
    return max(_proc_bytes("self/status", "VmHWM") - before, 0)


def require(needed: float, device: torch.device) -> None:
    """Linux kills a process that runs out of memory, so a CPU's peers check beforehand."""
    if device.type == "cpu" and Path("/proc/meminfo").exists():
        available = _proc_bytes("meminfo", "MemAvailable")
        if needed > 0.8 * available:
            raise Unavailable(
                f"out of memory: needs about {needed / 2**30:.1f} GiB of {available / 2**30:.1f}"
            )
