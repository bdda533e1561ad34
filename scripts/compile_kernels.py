"""Compiles the Triton kernels for a GPU that need not be there, and lists their resources.

    python scripts/compile_kernels.py sm90 --dtype bfloat16 --shapes 32x24 [--json]

It runs the real launchers on CPU tensors, against a driver that only names the target, so the
kernels get the very arguments, tiles and specialisations that they would get on that GPU.
"""

import argparse
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from graphormer_fast.kernels import launch

TARGETS = {
    "sm80": ("cuda", 80, 32),
    "sm90": ("cuda", 90, 32),
    "sm100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}


def compile_instead_of_launching(target: str) -> dict[int, tuple[Any, dict[str, Any]]]:
    """Returns a dict that collects each distinct kernel with its compile-time arguments."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
    )
    triton.runtime.driver.set_active(driver)
    torch.version.hip = "assumed" if TARGETS[target][0] == "hip" else None
    compiled: dict[int, tuple[Any, dict[str, Any]]] = {}
    run = triton.JITFunction.run

    def record(function: Any, *arguments: Any, **options: Any) -> None:
        kernel = run(function, *arguments, **options | {"warmup": True})
        compiled[id(kernel)] = (
            kernel,
            dict(zip(function.arg_names, arguments, strict=False)) | options,
        )

    triton.JITFunction.run = record
    return compiled


def both_passes(sizes: list[int], relations: int, shape: str, args: argparse.Namespace) -> None:
    q = torch.zeros(sum(sizes), *map(int, shape.split("x")), dtype=getattr(torch, args.dtype))
    ids = torch.zeros(
        sum(n * n for n in sizes), dtype=torch.int32 if args.wide_ids else torch.uint16
    )
    seed = torch.tensor(1) if args.dropout else None
    inputs = (q, q, q, torch.zeros(relations, q.shape[1]), ids, torch.tensor(sizes), seed)
    out, stats = launch.forward(*inputs, args.dropout, 0.5)
    launch.backward(*inputs, out, stats, out, args.dropout, 0.5, False, not args.table_only, True)


def resources(kernel: Any) -> dict[str, Any]:
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            report = subprocess.check_output(command, text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
        tensor_cores = re.search(r"\b(wgmma\.mma|mma\.sync|tcgen05\.mma)", kernel.asm["ptx"])
        atomics = re.search(r"\b(atom|red)\.global", kernel.asm["ptx"])
    else:
        report = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
        tensor_cores, atomics = re.search("v_mfma", report), re.search("_atomic_", report)
    registers, spilled = (int(re.findall(pattern, report)[0]) for pattern in patterns)
    return {
        "registers": registers,
        "spilled_bytes": spilled,
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": bool(tensor_cores),
        "atomics": bool(atomics),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--shapes", nargs="+", default=["32x24"], help="heads x head dim")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--wide-ids", action="store_true")
    parser.add_argument("--table-only", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    compiled = compile_instead_of_launching(args.target)
    rows = []
    for shape in args.shapes:
        compiled.clear()
        both_passes([5, 20, 40, 70], 7, shape, args)
        first = len(compiled)
        # Other sizes, with the values that Triton likes to specialise on: 1 and multiples of 16.
        both_passes([16] * 16 + [1, 32, 64, 256, 333], 1, shape, args)
        both_passes([128], 4096, shape, args)
        for index, (kernel, arguments) in enumerate(compiled.values()):
            row = {"kernel": kernel.name, "shape": shape, "tile": arguments.get("TILE")}
            row |= {"whole": arguments.get("WHOLE", False), "recompiled": index >= first}
            rows.append(row | resources(kernel))
    if args.json:
        print(json.dumps(rows))
    else:
        print(*rows[0], sep="\t")
        for row in rows:
            print(*row.values(), sep="\t")


if __name__ == "__main__":
    main()
