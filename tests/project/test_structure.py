"""What may depend on what. docs/architecture.md describes these levels."""

import ast
import graphlib
import re

import pytest

from graphormer_fast import limits
from graphormer_fast._native import C
from helpers import ROOT, run_python

CSRC_LEVELS = {
    "base": 0,
    "simd": 1,
    "graph": 2,
    "attention": 2,
    "layer": 3,
    "frozen": 4,
    "bindings": 5,
}
# A part of the package imports only from the lines above its own.
PYTHON_LEVELS = [
    "_native atomic dialects limits progress",
    "config layout",
    "batch featurization losses",
    "kernels reference",
    "data",
    "algos compat ops",
    "explanation functional",
    "modules",
    "checkpoints",
    "model",
    "hosts",
    "frozen",
    "molecules selfcheck",
    "_migrations",
    "__init__",
    "benchmark",
    "cli",
    "__main__",
]


def python_imports():
    """For each module, those of the package that it imports anywhere, also lazily or for types."""
    files = {}
    for folder, prefix in ((ROOT / "graphormer_fast", ()), (ROOT / "kernels", ("kernels",))):
        files |= {
            (*prefix, *x.relative_to(folder).with_suffix("").parts): x for x in folder.rglob("*.py")
        }

    def resolve(*path):
        return next((x for x in (path, (*path, "__init__")) if x in files), None)

    imports = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                paths = [x.name.split(".") for x in node.names]
                imports[module] |= {resolve(*x[1:]) for x in paths if x[0] == "graphormer_fast"}
            elif isinstance(node, ast.ImportFrom):
                first, *rest = (node.module or "").split(".")
                if not node.level and first != "graphormer_fast":
                    continue
                base = (
                    [*module[: -node.level], *filter(None, (first, *rest))] if node.level else rest
                )
                imports[module] |= {resolve(*base, x.name) or resolve(*base) for x in node.names}
    return {module: others - {None} for module, others in imports.items()}  # None is the extension


def test_python_imports_form_no_circle():
    imports = python_imports()
    assert ("data", "collation") in imports["__init__",]
    graphlib.TopologicalSorter(imports).prepare()


def test_python_imports_point_down():
    levels = {name: at for at, line in enumerate(PYTHON_LEVELS) for name in line.split()}
    upward = [
        (module, other)
        for module, others in python_imports().items()
        for other in others
        if other[0] != module[0] and levels[other[0]] >= levels[module[0]]
    ]
    assert not upward


def test_includes_point_down():
    csrc = ROOT / "csrc"
    for file in [*csrc.rglob("*.h"), *csrc.rglob("*.cpp")]:
        own = file.relative_to(csrc).parts[0]
        for name in re.findall(r'#include "(.*)"', file.read_text(encoding="utf-8")):
            other = (file.parent / name).resolve().relative_to(csrc.resolve()).parts[0]
            assert other == own or CSRC_LEVELS[other] < CSRC_LEVELS[own], (file, name)


def test_the_limits_are_the_extensions():
    assert (limits.MAX_HEAD_DIM, limits.UNREACHABLE) == (C.MAX_HEAD_DIM, C.UNREACHABLE)


@pytest.mark.parametrize("module, stranger", [("reference", "_C"), ("cli.check", "benchmark")])
def test_independence(module, stranger):
    code = f"import sys, graphormer_fast.{module}; print(*sys.modules)"
    assert f"graphormer_fast.{stranger}" not in run_python("-c", code).split()
