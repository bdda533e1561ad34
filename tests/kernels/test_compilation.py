"""Compiles every kernel for GPUs that need not be here, as the launchers would."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import ROOT, run_python

pytest.importorskip("triton")

SHARED_BYTES = {"sm80": 99 * 1024, "sm90": 99 * 1024, "gfx942": 64 * 1024}
VARIANTS = {
    "presets": "--dtype bfloat16 --shapes 8x10 32x16 32x24 32x32",
    "fp16": "--dtype float16 --shapes 32x24 --dropout 0 --wide-ids",
    "fp32": "--dtype float32 --shapes 8x10",
}
CASES = [(target, "presets") for target in SHARED_BYTES]
CASES += [("sm80", "fp16"), ("sm90", "fp32"), ("gfx942", "fp32")]
KERNELS = {
    "align_ids",
    "attention_forward",
    "attention_backward_queries",
    "attention_backward_keys",
    "sum_pieces",
    "sum_runs",
}


@pytest.fixture(scope="module")
def reports():
    def compile_for(target, variant):
        script = ROOT / "scripts" / "compile_kernels.py"
        return json.loads(
            run_python(script, target, "--json", *VARIANTS[variant].split(), timeout=900)
        )

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return {case: pool.submit(compile_for, *case) for case in CASES}


@pytest.mark.parametrize("target, variant", CASES)
def test_resources(reports, target, variant):
    rows = reports[target, variant].result()
    assert {row["kernel"] for row in rows} == KERNELS
    for row in rows:
        assert not row["recompiled"] and not row["atomics"], row
        assert row["shared_bytes"] <= SHARED_BYTES[target], row
        if variant != "fp32":
            assert row["spilled_bytes"] == 0, row
            assert row["tensor_cores"] == row["kernel"].startswith("attention"), row
