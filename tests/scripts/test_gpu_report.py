"""scripts/gpu_report.py, rehearsed at tiny sizes in Triton's interpreter."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from graphormer_fast.benchmark.workloads import graph_files
from helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")
pytest.importorskip("triton")

STEPS_THAT_GO_WRONG = """
import json, os, time
from gpu_suite.processes import Step, run

def hangs():
    print(os.getcwd() + "/file")
    yield {"first": 1}
    time.sleep(600)

steps = [Step("crashes", os.abort), Step("raises", lambda: 1 / 0), Step("hangs", hangs)]
print(json.dumps(list(run([*steps, Step("late", print)], 1, time.monotonic() + 3))))
"""


def report(folder, *flags, **environment):
    file = folder / "report.json"
    command = [sys.executable, ROOT / "scripts" / "gpu_report.py", "--output", file, *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert file.exists(), done.stderr
    return done, {step["name"]: step for step in json.loads(file.read_bytes())["steps"]}


def test_steps_that_go_wrong_keep_what_they_have():
    code = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))" + STEPS_THAT_GO_WRONG
    out = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=ROOT / "scripts")
    _, raises, hangs, _ = steps = json.loads(out)
    assert [step["status"] for step in steps] == ["failed", "failed", "out of time", "not started"]
    assert "ZeroDivisionError" in raises["output"]
    assert (hangs["output"], hangs["results"]) == ("./file\n", [{"first": 1}])


@pytest.mark.skipif(torch.cuda.is_available(), reason="would run the whole report")
def test_a_missing_gpu_is_reported(tmp_path):
    done, steps = report(tmp_path)
    assert done.returncode == 1
    assert [(x["name"], x["status"]) for x in steps.values()] == [
        ("find the cuda device", "failed")
    ]


def test_the_manuals_file_of_graphs_keeps_the_molecules_whole(tmp_path, monkeypatch):
    pytest.importorskip("rdkit")
    page = (ROOT / "docs" / "benchmark.md").read_text(encoding="utf-8")
    (snippet,) = [x for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "smiles" in x]
    monkeypatch.chdir(tmp_path)
    exec(snippet, names := {"smiles": ["C", "[Na+].[Cl-]", "c1ccccc1C=O"]})
    found = graph_files.load(tmp_path / "molecules.pt", 3, 1).batches[0]
    found.sort(key=lambda graph: graph["num_nodes"])
    for graph, expected in zip(found, map(names["gf"].from_smiles, names["smiles"]), strict=True):
        for key, value in graph.items():
            np.testing.assert_array_equal(value, expected[key])


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the report itself")
def test_the_full_report_without_rdkit_or_transformers_and_with_a_failing_step(tmp_path):
    for package in ("rdkit", "transformers"):
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError('not installed')")
    (tool := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\necho "$1 $2 found 1"; exit 1')
    tool.chmod(0o755)
    edges = [[0, 1, 0, 1, 1, 2], [1, 0, 1, 0, 2, 1]]
    np.savez(file := tmp_path / "g.npz", node_ptr=[0, 2, 5], edge_ptr=[0, 2, 6], edge_index=edges)
    flags = "--full --device cpu --skip-build --jobs 2 --minutes 30 -k times_itself".split()
    path = os.pathsep.join([str(tmp_path), *os.get_exec_path()])
    done, steps = report(tmp_path, *flags, "--molecules", file, PATH=path, PYTHONPATH=str(tmp_path))

    failed = {name: step["output"] for name, step in steps.items() if step["status"] != "passed"}
    assert done.returncode == 1 and failed == {"compute-sanitizer": "--tool memcheck found 1\n"}
    table = done.stdout.partition("we are faster.\n")[2]
    assert "all checks passed" in table and "1 passed" in table and "memcheck found 1" in table
    assert re.search(r"num_warps=1 maxnreg=128 num_stages=2: [\d.]+x cuda-graph", table)
    assert len(re.findall(r"^host, .* [\d.]+x host", table, re.MULTILINE)) == 2
    for kind, count, absent in (
        ("model", 7, {"transformers", "accelerated"}),
        ("host", 2, set()),
        ("attention", 5, {"flex", "flex-cuda-graph"}),  # which on a CPU has no backward pass
    ):
        training, inference = steps[f"{kind}, tiny, bf16, 2 molecules"]["results"]
        for case in (training, inference):
            untimed = {row["name"] for row in case["contenders"] if "median_ms" not in row}
            assert untimed <= absent and len(case["contenders"]) == count + len(absent), case
            assert case["workload"] == "g.npz"
