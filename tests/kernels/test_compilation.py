"""Compiles every kernel for GPUs that need not be here, as the launchers would."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import ROOT, run_python

pytest.importorskip("triton")

SHARED_BYTES = {"sm80": 99 * 1024, "sm90": 99 * 1024, "gfx942": 64 * 1024}
VARIANTS = {
    "base": "--dtype bfloat16 --presets base",
    "fp16": "--dtype float16 --presets slim --pair-bias --factors 1x256",
    "fp32": "--dtype float32 --presets base",
}
# Attention's fewest programs per SM, and the most bytes that it may spill to fit that many.
ATTENTION = {"base": (6, 96), "fp16": (6, 96), "fp32": (4, 768), "wide": (1, 1536)}
BY_RELATION = {"sum_blocks", "sum_segments"}  # which a bias per pair does without
KERNELS = {"attention_forward", "attention_backward", "sum_layers", *BY_RELATION}
KERNELS |= {"add_norm_forward", "add_norm_backward", "activate_forward", "activate_backward"}
KERNELS |= {"embed_tokens", "relation_table", "mark_rows", "sum_marked_rows"}
CASES = [("sm80", "fp16"), ("sm90", "base"), ("sm90", "fp32"), ("gfx942", "base")]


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
    assert {row["kernel"] for row in rows} >= KERNELS - (
        BY_RELATION if variant == "fp16" else set()
    )
    assert variant != "fp16" or any(row["preset"] == "factors 1x256" for row in rows)
    for row in rows:
        is_attention = row["kernel"].startswith("attention")
        programs, spilled = ATTENTION["wide" if "256" in row["preset"] else variant]
        assert not row["recompiled"] and not row["atomics"], row
        assert row["spilled_bytes"] <= (spilled if is_attention else 0), row
        assert row["shared_bytes"] <= SHARED_BYTES[target], row
        assert row["tensor_cores"] != "wgmma.mma", row
        if is_attention:
            assert row["tensor_cores"], row
            assert target == "gfx942" or row["programs_per_sm"] >= programs, row
