"""Compiles the Triton kernels for a GPU that need not be there, and lists their resources.

    python scripts/compile_kernels.py sm90 --dtype bfloat16 --presets slim base [--factors 8x10]

It runs training and inference of a one-layer model on CPU tensors, against a driver that only
names the target. So it finds every kernel, with the same arguments and specialisations that the
kernel would get on that GPU. For NVIDIA's targets, it also says how many programs fit one SM, and
how many instructions all warps of a program have in each loop.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import graphormer_fast as gf
from graphormer_fast.data.synthetic import random_molecule

TARGETS = {
    "sm80": ("cuda", 80, 32),
    "sm90": ("cuda", 90, 32),
    "sm100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}
# An SM's shared memory by compute capability, of which the driver takes 1 KiB for each program.
SHARED_KIB = {80: 164, 90: 228, 100: 228}


def compile_instead_of_launching(target: str) -> dict[int, Any]:
    """Returns a dict that collects each distinct kernel."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
    )
    triton.runtime.driver.set_active(driver)
    torch.version.hip = "assumed" if TARGETS[target][0] == "hip" else None
    # Triton is to compile, while the package takes CPU tensors as it does for the interpreter.
    triton.knobs.runtime.interpret = False
    os.environ["TRITON_INTERPRET"] = "1"
    compiled: dict[int, Any] = {}
    run = triton.JITFunction.run

    def record(function: Any, *arguments: Any, **options: Any) -> None:
        kernel = run(function, *arguments, **options | {"warmup": True})
        compiled[id(kernel)] = kernel

    triton.JITFunction.run = record
    return compiled


def steps(model: gf.Graphormer, sizes: Sequence[int], args: argparse.Namespace) -> None:
    generator = np.random.default_rng(0)
    batch = gf.collate([random_molecule(nodes, generator) for nodes in sizes], model.config)
    pair_bias = None
    if args.pair_bias:
        shape = len(batch.relation_ids), model.config.num_attention_heads
        pair_bias = torch.zeros(shape, requires_grad=True)
    dtype = getattr(torch, args.dtype)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = model.train()(batch, pair_bias=pair_bias).sum()
        if args.inference:
            with torch.no_grad():
                model.eval()(batch, pair_bias=pair_bias)
    loss.backward()


def attention_with_factors(shape: str, dtype: torch.dtype) -> None:
    heads, dim = map(int, shape.split("x"))
    batch = gf.collate([random_molecule(4, np.random.default_rng(0))], gf.GraphormerConfig())
    q = torch.zeros(batch.num_tokens, heads, dim, dtype=dtype, requires_grad=True)
    table = torch.zeros(batch.num_relations, heads, requires_grad=True)
    factors = {"score_factor": table, "weight_factor": table}
    gf.attention(q, q, q, table, batch, 0.1, backend="triton", **factors).sum().backward()


def programs_per_sm(kernel: Any, registers: int) -> int:
    """An SM's four schedulers have 16,384 registers each, which a thread gets in eights."""
    warps = min(4 * (16384 // (32 * 8 * -(-registers // 8))), 64)
    shared = SHARED_KIB[kernel.metadata.target.arch] * 1024 // (kernel.metadata.shared + 1024)
    return min(warps // kernel.metadata.num_warps, shared, 32)


def loop_lengths(assembly: str) -> list[int]:
    """A loop ends in a branch backwards, and an instruction has 16 bytes."""
    branches = re.findall(r"/\*([0-9a-f]+)\*/[^;]*BRA[^;]* 0x([0-9a-f]+)", assembly)
    spans = [int(source, 16) - int(target, 16) for source, target in branches]
    return [span // 16 + 1 for span in spans if span > 0]


def resources(kernel: Any) -> dict[str, Any]:
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
            report = subprocess.check_output(command, text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
        tensor_cores = re.search(r"\b(wgmma\.mma|mma\.sync|tcgen05\.mma)", kernel.asm["ptx"])
        atomics = re.search(r"\b(atom|red)\.global", kernel.asm["ptx"])
    else:
        report = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
        tensor_cores, atomics = re.search("(v_mfma)", report), re.search("_atomic_", report)
    registers, spilled = (int(re.findall(pattern, report)[0]) for pattern in patterns)
    return {
        "registers": registers,
        "spilled_bytes": spilled,
        "shared_bytes": kernel.metadata.shared,
        "programs_per_sm": programs_per_sm(kernel, registers) if "cubin" in kernel.asm else None,
        "loops": [length * kernel.metadata.num_warps for length in loop_lengths(report)],
        "tensor_cores": tensor_cores[1] if tensor_cores else "",
        "atomics": bool(atomics),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--dtype", default="bfloat16", help="float32, or autocast's")
    parser.add_argument("--presets", nargs="*", default=["base"])
    parser.add_argument(
        "--factors", nargs="+", default=[], metavar="HEADSxDIM", help="attention with both factors"
    )
    parser.add_argument("--pair-bias", action="store_true")
    parser.add_argument("--inference", action="store_true", help="as well as training")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    compiled = compile_instead_of_launching(args.target)
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.1)
    rows = []
    for preset in args.presets:
        config = gf.GraphormerConfig.preset(preset, num_hidden_layers=1, **rates)
        model = gf.Graphormer(config, backend="triton")
        compiled.clear()
        steps(model, [4, 40], args)
        first = len(compiled)
        # Other sizes, with the values that Triton likes to specialise on: 1 and multiples of 16.
        steps(model, [1] * 16, args)
        steps(model, [15], args)
        for index, kernel in enumerate(compiled.values()):
            row = {"kernel": kernel.name, "preset": preset, "recompiled": index >= first}
            rows.append(row | resources(kernel))
    for shape in args.factors:
        compiled.clear()
        attention_with_factors(shape, getattr(torch, args.dtype))
        for kernel in compiled.values():
            row = {"kernel": kernel.name, "preset": f"factors {shape}", "recompiled": False}
            rows.append(row | resources(kernel))
    if args.json:
        print(json.dumps(rows))
    else:
        print(*rows[0], sep="\t")
        for row in rows:
            print(*row.values(), sep="\t")


if __name__ == "__main__":
    main()
