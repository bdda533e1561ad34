import json

import pytest
import torch

from graphormer_fast.benchmark import timing
from graphormer_fast.cli import main

QUICK = ["--batch-size", "3", "--batches", "2", "--seconds", "0"]


@pytest.fixture(autouse=True)
def tiny_matmul(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_MATMUL_SIDE", 32)


@pytest.fixture
def no_code_generation():
    """`torch.compile` traces as usual, but does not spend minutes on generating code."""
    if torch.cuda.is_available():
        yield
        return
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


@pytest.fixture
def report(tmp_path):
    """Runs the benchmark, and gives its JSON."""

    def run(*flags, status=0):
        path = tmp_path / "report.json"
        assert main(["bench", *QUICK, "--json", str(path), *map(str, flags)]) == status
        found = json.loads(path.read_text())
        assert found["format"] == 1 and found["machine"]["versions"]["torch"]
        return found

    return run


@pytest.fixture
def bench(report):
    """Per case, its contenders by name."""

    def run(*flags, status=0):
        cases = report(*flags, status=status)["cases"]
        return [{one["name"]: one for one in case["contenders"]} for case in cases]

    return run


@pytest.fixture
def refusal(capsys):
    def run(*flags):
        assert main(["bench", *map(str, flags)]) == 2
        return capsys.readouterr().err

    return run
