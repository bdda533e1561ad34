"""Builds the C++ extension. pyproject.toml has everything else.

GRAPHORMER_FAST_CXXFLAGS adds compiler and linker flags, such as -Werror or a sanitizer.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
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
        compile_command, link_command = command + includes, [*command, *PLATFORM_LINK, "-shared"]
        folder, target = Path(self.build_temp), Path(self.get_ext_fullpath(ext.name))
        objects = {folder / f"{name.replace('/', '_')}.o": Path(name) for name in ext.sources}
        for needed in (folder, target.parent):
            needed.mkdir(parents=True, exist_ok=True)
        if shutil.which("ninja") is None:  # in a bare checkout; pip brings it along
            commands = [[*compile_command, "-c", cpp, "-o", obj] for obj, cpp in objects.items()]
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(subprocess.check_call, commands))
            subprocess.check_call([*link_command, *objects, "-o", target])
            return
        rules = [
            "rule compile",
            f"  command = {shlex.join(compile_command)} -MMD -MF $out.d -c $in -o $out",
            "  depfile = $out.d",
            "  deps = gcc",
            "rule link",
            f"  command = {shlex.join(link_command)} $in -o $out",
            *(f"build {escaped(obj)}: compile {escaped(cpp)}" for obj, cpp in objects.items()),
            f"build {escaped(target)}: link {' '.join(map(escaped, objects))}",
        ]
        (folder / "build.ninja").write_text("\n".join(rules) + "\n")
        subprocess.check_call(["ninja", "-C", folder])


setup(
    license="MIT",
    ext_modules=[Extension("graphormer_fast._C", sorted(map(str, Path("csrc").rglob("*.cpp"))))],
    cmdclass={"build_ext": BuildWithNinja},
)
