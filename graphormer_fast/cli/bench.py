"""Checks our results against the reference, and times them beside the peers."""

import argparse
import importlib
import importlib.util
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..benchmark import attention, graph_files, model, plots, preprocess, report, workloads
from ..benchmark.case import DROPOUT, OURS, Settings
from ..benchmark.compare import compare
from ..benchmark.timing import measure
from ..config import PRESETS, GraphormerConfig
from ..molecules.io.files import MoleculeFile, add_reader_flags, example_molecules
from ..progress import Progress
from . import common

STAGES = {"preprocess": preprocess, "attention": attention, "model": model}
_PEERS = list(dict.fromkeys(name for stage in STAGES.values() for name in stage.PEERS))
# The overview leaves out what compiles for minutes, and what needs more than the `bench` extra.
_BASELINES = ("reference", "eager", "sdpa", "sdpa-buckets")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, common.positive
    add("stage", nargs="?", choices=STAGES, help="against all peers (default: a short overview)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--file",
        type=Path,
        help="molecules, an .npz of graphs, or a .pt of PyG graphs (default: RDKit's NCI sample)",
    )
    source.add_argument(
        "--sweep",
        nargs="*",
        type=positive,
        metavar="NODES",
        help="equal-sized graphs of these sizes (default: 16 to 4096)",
    )
    add("--nodes", type=positive, help="only the file's graphs of exactly this size")
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument("--preset", choices=PRESETS, default="slim")
    shape.add_argument(
        "--shape", nargs="+", action="extend", metavar="HEADSxDIM", help="for instance 32x24 4x64"
    )
    common.add_device_flags(parser)
    add("--dtype", choices=["float32", "bfloat16", "float16", "int8"], default="float32")
    add("--dropout", type=float, default=DROPOUT, help=f"in training (default: {DROPOUT})")
    add("--batch-size", type=positive, default=64, help="a sweep lowers it for large graphs")
    add("--batches", type=positive, default=3, help="how many to draw from the file (default: 3)")
    add("--peers", nargs="*", choices=_PEERS, metavar="PEER", help=", ".join(_PEERS))
    add(
        "--contender",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="your own attention: function(q, k, v, bias, lengths, dropout_p)",
    )
    add("--only", choices=["inference", "training"], help="leave out the other")
    add("--with-collation", action="store_true", help="count collation in the model's time")
    add("--pair-bias", action="store_true", help="give the model a bias per pair, with a gradient")
    add("--cold", action="store_true", help="empty the caches before every timing")
    add("--seconds", type=float, default=3.0, help="to time each comparison for (default: 3)")
    add("--json", type=Path, metavar="FILE")
    add("--plot", type=Path, metavar="FILE")
    add("--compare", nargs=2, type=Path, metavar=("BEFORE", "AFTER"), help="two files from --json")
    add_reader_flags(parser)


def _check_flags(args: argparse.Namespace) -> None:
    """Also settles the stage, where other flags imply or have swallowed it."""
    for stage in STAGES:
        if args.stage is None and stage in (args.shape or [])[1:]:
            args.stage = args.shape.pop(args.shape.index(stage))
    needs = {
        "--contender": (args.contender, "attention"),
        "--pair-bias": (args.pair_bias, "model"),
        "--dtype int8": (args.dtype == "int8", "model"),
    }
    for flag, (given, stage) in needs.items():
        if given:
            args.stage = args.stage or stage
            if args.stage != stage:
                raise ValueError(f"{flag} is for the stage {stage}, not {args.stage}")
    if args.dtype == "int8" and (args.only == "training" or args.device != "cpu"):
        raise ValueError("--dtype int8 is for inference on a CPU")
    if args.nodes and args.sweep is not None:
        raise ValueError("--nodes picks from a file; --sweep takes its own sizes")
    if not 0 <= args.dropout < 1:
        raise ValueError(f"--dropout {args.dropout} must be at least 0 and below 1")
    if not 0 <= args.seconds < math.inf:
        raise ValueError(f"--seconds {args.seconds} must be finite and not negative")
    common.check_writable("--json", args.json)
    common.check_writable("--plot", args.plot)
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")


def _function(name: str) -> Callable[..., torch.Tensor]:
    if not (found := re.fullmatch(r"(\w[\w.]*):(\w+)", name)):
        raise ValueError(f"--contender {name} is not module:function, such as my_kernel:attend")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        function = getattr(importlib.import_module(found[1]), found[2])
    except Exception as error:  # the user's module may fail in any way
        raise ValueError(f"--contender {name}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise ValueError(f"--contender {name} is a {type(function).__name__}, not a function")
    return function


def _configs(args: argparse.Namespace) -> Iterator[GraphormerConfig]:
    if args.shape is None:
        yield GraphormerConfig.preset(args.preset)
    for shape in dict.fromkeys(args.shape or []):
        if not (found := re.fullmatch(r"(\d+)x(\d+)", shape)):
            raise ValueError(f"--shape {shape} is not heads x head dim, such as 32x24")
        heads, width = int(found[1]), int(found[1]) * int(found[2])
        yield GraphormerConfig.preset(
            "slim", num_attention_heads=heads, embedding_dim=width, ffn_embedding_dim=width
        )


def _workloads(args: argparse.Namespace) -> list[workloads.Workload]:
    if args.sweep is not None:
        sizes = args.sweep or workloads.SWEEP_SIZES
        return [workloads.equal_sized(nodes, args.batch_size) for nodes in sizes]
    if args.file and args.file.suffix.lower() in graph_files.SUFFIXES:
        return [graph_files.load(args.file, args.batch_size, args.batches, args.nodes)]
    if args.file is None and importlib.util.find_spec("rdkit") is None:
        print("RDKit is not installed, so the molecules are synthetic", file=sys.stderr)
        return [workloads.synthetic(args.batch_size, args.batches, args.nodes)]
    file = MoleculeFile.from_flags(args.file, args) if args.file else example_molecules()
    return [workloads.from_file(file, args.batch_size, args.batches, nodes=args.nodes)]


def run(args: argparse.Namespace) -> int:
    if args.compare:
        if args.stage or args.json or args.plot:
            raise ValueError("--compare only prints, so it takes no stage, --json or --plot")
        print(compare(*args.compare))
        return 0
    _check_flags(args)
    configs, contenders = list(_configs(args)), {name: _function(name) for name in args.contender}
    device, dtype = common.set_up_device(args), getattr(torch, args.dtype)
    machine = common.describe_machine(device, dtype if dtype.is_floating_point else torch.float32)
    common.print_machine(machine)

    stages = [STAGES[args.stage]] if args.stage else list(STAGES.values())
    peers = _BASELINES if args.peers is None and args.stage is None else args.peers
    loaded = _workloads(args)
    jobs = [
        (config, workload, stage)
        for config in configs
        for workload in loaded
        for stage in stages
        if stage is not preprocess or config is configs[0]
    ]
    progress = Progress()
    results: list[dict[str, Any]] = []
    for done, (config, workload, stage) in enumerate(jobs):
        progress.show(done / len(jobs), f"preparing {workload.name}")
        settings = Settings(
            workload.fitted(config),
            device,
            dtype,
            args.with_collation,
            dropout=args.dropout,
            cold=args.cold,
            pair_bias=args.pair_bias,
            contenders=contenders,
        )
        for case in stage.cases(workload, settings):
            kind = "training" if case.training else "inference"
            if case.stage != "preprocess" and args.only not in (None, kind):
                continue
            fraction, label = (done + case.training / 2) / len(jobs), f"{case.stage}, {case.work}"

            def show(text: str, fraction: float = fraction, label: str = label) -> None:
                progress.show(fraction, f"{label}: {text}")

            results.append(measure(case, settings, peers, args.seconds, show))
            progress.clear()
            print(f"\n{report.table(results[-1], args.dtype)}", flush=True)
    if args.json:
        report.write_json(args.json, machine, args.dtype, results)
    if args.plot:
        plots.write_plot(args.plot, machine, args.dtype, results)
    rows = [one for case in results for one in case["contenders"]]
    for name in sorted(set(args.peers or ()) - {one["name"] for one in rows}):
        print(f"{name} has no row for this stage, pass, device and dtype", file=sys.stderr)
    failed = {one["name"] for one in rows if "unavailable" in one}
    return int(bool(failed & {OURS, *contenders}))
