"""Runs each step in a process of its own, so that a crash or a hang costs only that step.

The processes are forked, which spares each the seconds that importing torch takes. So the parent
must never use the GPU.
"""

import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
_KEPT_CHARACTERS = 20_000
# Of steps that run one after the other, each may take this many times its share of the time left.
_OVERDRAFT = 2.5

Record = dict[str, Any]


class Step(NamedTuple):
    name: str
    work: Callable[[], Iterable[Record] | None]
    """Fails by raising. What it has yielded until then is kept."""
    quiet: bool = False
    """Whether the table leaves the step out if it passes."""


class _Process:
    def __init__(self, step: Step, deadline: float) -> None:
        self.step, self.start, self.deadline = step, time.monotonic(), deadline
        self.output, self.results = (
            tempfile.TemporaryFile("w+", 1, "utf-8", errors="replace") for _ in range(2)
        )
        self.process = multiprocessing.get_context("fork").Process(target=self._work)
        self.process.start()
        assert self.process.pid is not None
        self.group = self.process.pid

    def _work(self) -> None:
        os.setsid()  # so that its compilers can be stopped with it
        os.chdir(ROOT)
        for descriptor in (1, 2):
            os.dup2(self.output.fileno(), descriptor)
        sys.stdout = sys.stderr = open(1, "w", 1, "utf-8", closefd=False)
        for result in self.step.work() or ():
            print(json.dumps(result), file=self.results)

    def finish(self) -> Record:
        """Stops what is left of the step. The record names no folder of this machine."""
        code = self.process.exitcode
        self.process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.group, signal.SIGKILL)
        self.process.join()
        with self.output, self.results:
            self.output.seek(0)
            self.results.seek(0)
            output = self.output.read()[-_KEPT_CHARACTERS:]
            results = [json.loads(line) for line in self.results if line.endswith("\n")]
        for folder, short in ((ROOT, "."), (Path(sys.prefix), "<python>"), (Path.home(), "~")):
            output = output.replace(f"{folder}/", f"{short}/")
        status = "out of time" if code is None else "failed" if code else "passed"
        return _record(self.step, status, time.monotonic() - self.start, output, results)


def _record(step: Step, status: str, seconds: float, output: str, results: list[Record]) -> Record:
    facts = {"name": step.name, "quiet": step.quiet, "status": status, "seconds": round(seconds, 1)}
    return facts | {"output": output, "results": results}


def run(steps: Sequence[Step], jobs: int, deadline: float) -> Iterator[Record]:
    """Runs the steps in order, `jobs` at a time, and yields a record as each one ends."""
    waiting, running = list(steps), list[_Process]()
    try:
        while running or (waiting and time.monotonic() < deadline):
            while waiting and len(running) < jobs and (now := time.monotonic()) < deadline:
                share = min(_OVERDRAFT / len(waiting), 1) if jobs == 1 else 1
                running.append(_Process(waiting.pop(0), now + share * (deadline - now)))
            # A step's own children may hold its sentinel open, so this also polls.
            multiprocessing.connection.wait([one.process.sentinel for one in running], 0.2)
            for one in list(running):
                if not one.process.is_alive() or time.monotonic() >= one.deadline:
                    running.remove(one)
                    yield one.finish()
    finally:
        for one in running:
            one.finish()
    for step in waiting:
        yield _record(step, "not started", 0, "", [])
