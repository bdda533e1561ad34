"""Runs the kernels against the reference on this machine, and fails on a mismatch."""

import argparse
import importlib.util
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from .. import selfcheck
from . import common

# Graph sizes on both sides of every tile boundary, of the C++ and the Triton kernels.
_SIZES = (1, 2, 15, 16, 17, 32, 33, 42, 43, 49, 64, 65, 150)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Attention: the dtype, the heads and their dim, the dropout, and whether it has both factors.
_CPU_CASES = [
    *itertools.product(_DTYPES, [(8, 10), (32, 24), (3, 7), (1, 256)], [0.0, 0.1], [False]),
    *itertools.product([torch.float32], [(8, 10), (1, 256)], [0.1], [True]),
]
# Triton compiles some five kernels for each case.
_TRITON_CASES = [
    (torch.float32, (8, 10), 0.0, False),
    (torch.bfloat16, (32, 24), 0.1, False),
    (torch.float16, (3, 16), 0.1, True),
]
# A training step: autocast's dtype, whether there is a bias per pair, and the config.
_STEP_CASES: list[tuple[torch.dtype, bool, dict[str, Any]]] = [
    (torch.float32, True, {"preset": "slim", "pre_layernorm": True}),
    (torch.bfloat16, False, {"preset": "base"}),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_device_flags(parser)


def _checks(device: torch.device, backend: str) -> Iterator[tuple[str, dict[str, float]]]:
    for dtype, (heads, dim), p, scaled in _TRITON_CASES if backend == "triton" else _CPU_CASES:
        factors = selfcheck.FACTORS if scaled else ()
        problem = selfcheck.random_problem(_SIZES, heads, dim, dtype, device, p, factors=factors)
        name = f"attention {str(dtype).removeprefix('torch.')}, {heads} x {dim}, dropout {p}"
        name += ", factors" * scaled
        yield name, selfcheck.error_ratios(problem, backend, selfcheck.FP32_NOISE)
    for dtype, biased, fields in _STEP_CASES:
        name = f"training step {str(dtype).removeprefix('torch.')}, {fields['preset']}"
        yield name, selfcheck.step_ratios(device, backend, dtype, biased, **fields)
    if backend == "cpu":
        yield "frozen models", selfcheck.frozen_ratios()
    if importlib.util.find_spec("numba") is None:
        print("skipped   collation and the model: the reference needs numba")
    else:
        yield "collation and the model, float32", selfcheck.model_ratios(device, backend)


def run(args: argparse.Namespace) -> int:
    device = common.set_up_device(args)
    # A named backend cannot fall back, so a pass means that the kernels ran.
    backend = "cpu" if device.type == "cpu" else "triton"
    common.print_machine(common.describe_machine(device, torch.float32, backend))
    print("Each figure is an error over the allowed error, so it must not exceed 1.")
    failures = 0
    for name, ratios in _checks(device, backend):
        passed = all(math.isfinite(ratio) and ratio <= 1 for ratio in ratios.values())
        failures += not passed
        figures = "  ".join(f"{result} {ratio:.2f}" for result, ratio in ratios.items())
        print(f"{'ok' if passed else 'MISMATCH':<10}{name:<50}{figures}", flush=True)
    print(f"{failures} checks failed" if failures else "all checks passed")
    return int(failures > 0)
