"""Builds the C++ extension. pyproject.toml has everything else.

GRAPHORMER_FAST_CXXFLAGS adds compiler and linker flags, such as -Werror or a sanitizer.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# No -march=native and no -ffast-math: the instruction set is chosen at run time, and masking
# relies on infinities.
FLAGS = "-std=c++17 -O3 -fPIC -fvisibility=hidden -ffp-contract=fast -fno-math-errno".split()
WARNINGS = "-Wall -Wextra -Wshadow -Wno-psabi".split()
# Apple's compiler has no OpenMP, so that build is single-threaded.
PLATFORM_COMPILE, PLATFORM_LINK = (
    ([], ["-undefined", "dynamic_lookup"]) if sys.platform == "darwin" else (["-fopenmp"], [])
)


def escaped(path: Path) -> str:
    return str(path.resolve()).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        if shutil.which(compiler[0]) is None:
            raise SystemExit(f"graphormer-fast needs GCC or Clang; '{compiler[0]}' was not found")
        extra = shlex.split(os.environ.get("GRAPHORMER_FAST_CXXFLAGS", ""))
        command = [*compiler, *FLAGS, *WARNINGS, *PLATFORM_COMPILE, *extra]
        includes = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        folder = Path(self.build_temp)
        objects = {source: source.replace("/", "_") + ".o" for source in ext.sources}
        target = escaped(Path(self.get_ext_fullpath(ext.name)))
        rules = [
            "rule compile",
            f"  command = {shlex.join(command + includes)} -MMD -MF $out.d -c $in -o $out",
            "  depfile = $out.d",
            "  deps = gcc",
            "rule link",
            f"  command = {shlex.join(command + PLATFORM_LINK)} -shared $in -o $out",
            *(f"build {obj}: compile {escaped(Path(source))}" for source, obj in objects.items()),
            f"build {target}: link {' '.join(objects.values())}",
        ]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(rules) + "\n")
        subprocess.run(["ninja", "-C", str(folder)], check=True)


setup(
    ext_modules=[Extension("graphormer_fast._C", sorted(map(str, Path("csrc").rglob("*.cpp"))))],
    cmdclass={"build_ext": BuildWithNinja},
)
