"""What may depend on what."""

import re

import pytest

from graphormer_fast import limits
from graphormer_fast._native import C
from helpers import ROOT, run_python

LEVELS = {"base": 0, "simd": 1, "graph": 2, "attention": 2, "layer": 3, "frozen": 4, "bindings": 5}


def test_the_limits_are_the_extensions():
    assert (limits.MAX_HEAD_DIM, limits.UNREACHABLE) == (C.MAX_HEAD_DIM, C.UNREACHABLE)


@pytest.mark.parametrize("module, stranger", [("reference", "_C"), ("cli.check", "benchmark")])
def test_independence(module, stranger):
    code = f"import sys, graphormer_fast.{module}; print(*sys.modules)"
    assert f"graphormer_fast.{stranger}" not in run_python("-c", code).split()


def test_includes_point_down():
    csrc = ROOT / "csrc"
    for file in [*csrc.rglob("*.h"), *csrc.rglob("*.cpp")]:
        own = file.relative_to(csrc).parts[0]
        for name in re.findall(r'#include "(.*)"', file.read_text(encoding="utf-8")):
            other = (file.parent / name).resolve().relative_to(csrc.resolve()).parts[0]
            assert other == own or LEVELS[other] < LEVELS[own], (file, name)
