"""What the commands share: flags, and the description of the machine."""

import argparse
import importlib.metadata
import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from .._native import C, threads
from ..molecules.batching import open_device
from ..ops.chooser import choose

_PACKAGES = (
    "torch",
    "triton",
    "numpy",
    "numba",
    "rdkit",
    "transformers",
    "scipy",
    "rustworkx",
    "onnxruntime",
    "openvino",
)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1, ... (default: cpu)")
    parser.add_argument("--threads", type=positive, help="default: torch's choice")


def add_reader_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the file (detected when left out)")
    group.add_argument(
        "--smiles-column", metavar="NAME", help="its name, or its number if there is no header"
    )
    group.add_argument("--delimiter", help="one character, or 'tab'")
    group.add_argument("--encoding", help="for instance cp1251 or shift_jis")


def set_up_device(args: argparse.Namespace) -> torch.device:
    if args.threads:
        torch.set_num_threads(args.threads)
    return open_device(args.device)


def check_writable(flag: str, path: Path | None) -> None:
    """Refuses an output path that cannot be written, so that no work is done in vain."""
    if path is not None and (path.is_dir() or not os.access(path.resolve().parent, os.W_OK)):
        raise ValueError(f"{flag} {path} must be a file in a folder that exists and is writable")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.processor() or platform.machine()


def describe_machine(
    device: torch.device, dtype: torch.dtype, backend: str = "auto"
) -> dict[str, Any]:
    versions = {"graphormer-fast": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "processor": _processor(),
        "system": f"{platform.system()} {platform.machine()}",
        "backend": choose(backend, torch.empty(0, dtype=dtype, device=device)).name,
        "instruction_set": C.active_isa(),
        "threads": C.team_size(threads()),
        "versions": versions,
    }


def print_machine(machine: dict[str, Any]) -> None:
    print(", ".join(f"{name} {version}" for name, version in machine["versions"].items()))
    print(
        "device {device} ({hardware}), backend {backend}, instruction set {instruction_set}, "
        "{threads} threads".format(**machine),
        flush=True,
    )
