"""Builds, checks, tests and times this checkout on a GPU, and writes one JSON file.

    python scripts/gpu_report.py [--full] [--molecules FILE] [--peptides FILE]

It needs a C++ compiler and a few packages, which it names if they are missing, and no network. A
step that fails or overruns its share of the time is recorded, and the others go on.
"""

import argparse
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_suite import checks, processes
from gpu_suite.processes import ROOT, Step

NEEDS = "torch triton numpy numba filelock tqdm safetensors pybind11 setuptools pytest".split()
# The shares of the time by which the build, and then the checks and the compilation, must end.
BUILT, CHECKED = 0.3, 0.45


def describe(command: str) -> str | None:
    try:
        done = subprocess.run(command.split(), cwd=ROOT, capture_output=True, encoding="utf-8")
    except OSError:
        return None
    return None if done.returncode else done.stdout.strip()


class Report:
    def __init__(self, file: Path, minutes: float, device: str) -> None:
        self.file, self.start, self.seconds = file, time.monotonic(), 60 * minutes
        self.steps: list[processes.Record] = []
        gpus = describe("nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv")
        commit = describe("git describe --always --dirty")
        self.facts = {"format": 2, "commit": commit, "gpus": gpus, "device": device}

    def run(self, steps: Sequence[Step], jobs: int, until: float) -> bool:
        """Runs steps until a share of the time has gone, and tells whether all so far passed."""
        for step in processes.run(steps, jobs, self.start + until * self.seconds):
            print(f"{step['status']:<12}{step['seconds']:6.1f} s  {step['name']}", flush=True)
            self.steps.append(step)
            # After every step, so that an interrupted run leaves what it has.
            text = json.dumps(self.facts | {"steps": self.steps}, indent=1)
            self.file.write_text(text + "\n", encoding="utf-8")
        return all(step["status"] == "passed" for step in self.steps)

    def give_up(self) -> int:
        for step in self.steps:
            if step["status"] != "passed":
                print(step["output"][-2000:], file=sys.stderr)
        return 1


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, cores = parser.add_argument, os.cpu_count() or 1
    add("--full", action="store_true", help="add more models, a host, a sweep and a sanitizer")
    for kind in ("molecules", "peptides"):
        add(f"--{kind}", type=lambda name: Path(name).resolve(), help="a file (default: synthetic)")
    add("--output", type=Path, default=Path("gpu-report.json"), help="default: %(default)s")
    add("--minutes", type=float, help="for everything (default: 7.5, or 9 with --full)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at tiny sizes")
    add("--jobs", type=int, default=min(cores, 32), help="processes that compile side by side")
    add("--skip-build", action="store_true", help="use the extension that is built already")
    add("-k", default="", metavar="EXPRESSION", help="selects tests, as in pytest")
    args = parser.parse_args()
    if args.minutes is None:
        args.minutes = 9 if args.full else 7.5
    if missing := [name for name in NEEDS if importlib.util.find_spec(name) is None]:
        parser.error(f"install these first: pip install {' '.join(missing)}")
    if args.jobs < 1 or not args.minutes > 0:
        parser.error("--jobs and --minutes must be positive")
    if args.output.is_dir() or not os.access(args.output.resolve().parent, os.W_OK):
        parser.error(f"--output {args.output} must be a file in a writable folder")
    for file in filter(None, (args.molecules, args.peptides)):
        if not file.is_file():
            parser.error(f"there is no file {file}")
    return args


def import_torch(rehearsal: bool) -> None:
    """Imports, once, what every forked step would otherwise import for itself."""
    sys.path.insert(0, str(ROOT))
    # A forked process cannot use CUDA if its parent has as much as counted the devices with it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the steps fill the cores already
    os.environ["TRITON_INTERPRET"] = str(int(rehearsal))
    import torch._dynamo

    if rehearsal:  # trace as usual, but generate no code for the CPU
        torch.compiler.set_stance(force_backend="aot_eager")


def main() -> int:
    args = parse_flags()
    device, jobs, rehearsal = args.device, args.jobs, args.device == "cpu"
    report = Report(args.output, args.minutes, device)
    import_torch(rehearsal)
    find = Step(f"find the {device} device", functools.partial(checks.find_device, device), True)
    build = [] if args.skip_build else [Step("build", checks.build, True)]
    if not (report.run([find], 1, BUILT) and report.run(build, 1, BUILT)):
        return report.give_up()

    from gpu_suite import plans, summary, timings  # these need the extension

    plan = plans.choose(args.full, rehearsal, args.molecules, args.peptides)
    with tempfile.TemporaryDirectory() as folder:
        steps = timings.Timings(plan, device, Path(folder))
        if not report.run(steps.preparing(), jobs, CHECKED):
            return report.give_up()
        checking = [
            Step("check", functools.partial(checks.check, device)),
            *(checks.sanitizer_steps(device) if args.full else []),
            *checks.test_steps(args.k, max(jobs // 2, 1)),
            Step("launches", functools.partial(checks.count_launches, device)),
        ]
        report.run([*checking, *steps.compiling()], jobs, CHECKED)
        passed = report.run(steps.timing(), 1, 1)
    print(f"\nwrote {args.output} after {time.monotonic() - report.start:.0f} s")
    if rehearsal:
        print("This was a rehearsal in Triton's interpreter, so its times mean nothing.")
    print(summary.summary(report.steps))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
