"""The steps that build the checkout, and check its results on the device."""

import functools
import math
import os
import runpy
import shutil
import subprocess
import sys
from typing import Any

from .processes import ROOT, Step

# The two files that are left out learn nothing from a GPU.
_TESTS = (
    "tests/kernels",
    "tests/benchmark/test_gpu_rows.py",
    *(f"--ignore=tests/kernels/test_{name}.py" for name in ("compilation", "fake_cuda")),
)


def find_device(device: str) -> None:
    import torch

    print(torch.__version__, torch.zeros(1, device=device).device)


def build() -> None:
    sys.exit(subprocess.call([sys.executable, "setup.py", "-q", "build_ext", "--inplace"]))


def check(device: str) -> None:
    from graphormer_fast.cli import main

    sys.exit(main(["check", "--device", device, "--threads", "1"]))


def _memcheck(tool: str, device: str) -> None:
    # torch's allocator would hide an access that strays from one tensor into the next.
    os.environ.update(PYTORCH_NO_CUDA_MEMORY_CACHING="1", PYTHONPATH=str(ROOT))
    command = [sys.executable, "-m", "graphormer_fast", "check", "--device", device]
    sys.exit(subprocess.call([tool, "--tool", "memcheck", "--error-exitcode", "1", *command]))


def sanitizer_steps(device: str) -> list[Step]:
    """`graphormer-fast check` under compute-sanitizer, if that is installed."""
    folders = [*os.get_exec_path(), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    if tool := shutil.which("compute-sanitizer", path=os.pathsep.join(folders)):
        return [Step("compute-sanitizer", functools.partial(_memcheck, tool, device))]
    print("compute-sanitizer is not installed, so it is left out")
    return []


def _tests(selection: str, part: int, parts: int) -> None:
    import pytest

    class Share:
        """Neighbouring tests stay together, since they compile the same kernels."""

        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            size = math.ceil(len(items) / parts)
            items[:] = items[part * size : (part + 1) * size]

    flags = ["-p", "no:cacheprovider", "-v", "--tb=short", "-k", selection]
    code = pytest.main([*flags, *_TESTS], [Share()])
    sys.exit(0 if part and code == pytest.ExitCode.NO_TESTS_COLLECTED else int(code))


def test_steps(selection: str, parts: int) -> list[Step]:
    return [
        Step(
            f"tests, part {part + 1} of {parts}", functools.partial(_tests, selection, part, parts)
        )
        for part in range(parts)
    ]


def count_launches(device: str) -> None:
    sys.path.insert(0, "bench")
    sys.argv = ["launches.py", "--device", device, "--batch-size", "2"]
    runpy.run_path("bench/launches.py", run_name="__main__")
