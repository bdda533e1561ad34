"""Checks our results against the reference, and times them beside the peers."""

import argparse
import dataclasses
import functools
import importlib
import importlib.util
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from ..benchmark import workloads
from ..benchmark.case import DROPOUT, OURS, Settings
from ..benchmark.reports.compare import compare
from ..benchmark.reports.files import write_json
from ..benchmark.reports.plots import write_plot
from ..benchmark.reports.tables import table
from ..benchmark.stages import attention, model, preprocess
from ..benchmark.timing import measure
from ..benchmark.workloads import graph_files
from ..config import PRESETS, GraphormerConfig
from ..molecules.io.files import MoleculeFile, example_molecules
from ..progress import Progress
from . import common

STAGES = {"preprocess": preprocess, "attention": attention, "model": model}
_PEERS = list(dict.fromkeys(name for stage in STAGES.values() for name in stage.PEERS))
# The overview leaves out what compiles for minutes, and what needs more than the `bench` extra.
_BASELINES = ("reference", "eager", "sdpa", "sdpa-buckets")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, common.positive
    add("stage", nargs="?", choices=STAGES, help="time this stage (default: an overview of all)")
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
        help="time equal-sized graphs of these sizes (default: 16 to 4096)",
    )
    add("--nodes", type=positive, help="take only the file's graphs of exactly this size")
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument("--preset", choices=PRESETS, default="slim", help="default: slim")
    shape.add_argument(
        "--shape", nargs="+", action="extend", metavar="HEADSxDIM", help="such as 32x24 4x64"
    )
    common.add_device_flags(parser)
    add("--dtype", choices=["float32", "bfloat16", "float16", "int8"], default="float32")
    add("--dropout", type=float, default=DROPOUT, help=f"the rate in training (default: {DROPOUT})")
    add("--batch-size", type=positive, default=64, help="default: 64, or less in a sweep")
    add("--batches", type=positive, default=3, help="how many batches to draw (default: 3)")
    add("--peers", nargs="*", choices=_PEERS, metavar="PEER", help="any of " + ", ".join(_PEERS))
    add(
        "--contender",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="your own attention: function(q, k, v, bias, lengths, dropout_p)",
    )
    add("--only", choices=["inference", "training"], help="time this pass alone")
    add("--with-collation", action="store_true", help="count collation in the model's time")
    add("--pair-bias", action="store_true", help="give the model a bias per pair, with a gradient")
    add("--cold", action="store_true", help="empty the caches before every timing")
    add("--seconds", type=float, default=3.0, help="the time per comparison (default: 3)")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--plot", type=Path, metavar="FILE", help="draw the results")
    add("--compare", nargs=2, type=Path, metavar=("BEFORE", "AFTER"), help="compare two reports")
    common.add_reader_flags(parser)


def _check_flags(args: argparse.Namespace) -> None:
    """Refuses flags that conflict. Sets the stage if a flag implies it, or `--shape` took it."""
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
    reading = args.smiles_column, args.delimiter, args.encoding
    file = MoleculeFile(args.file, *reading) if args.file else example_molecules()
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
    passes = [args.only == "training"] if args.only or args.dtype == "int8" else [False, True]
    shared = Settings(
        configs[0],
        device,
        dtype,
        peers=_BASELINES if args.peers is None and args.stage is None else args.peers,
        seconds=args.seconds,
        dropout=args.dropout,
        with_collation=args.with_collation,
        cold=args.cold,
        pair_bias=args.pair_bias,
        contenders=contenders,
    )
    jobs = [
        (stage, workload, dataclasses.replace(shared, config=workload.fitted(config)), training)
        for config, workload, stage in itertools.product(configs, _workloads(args), stages)
        if stage is not preprocess or config is configs[0]  # collation has no heads or passes
        for training in ([False] if stage is preprocess else passes)
    ]
    progress, results = Progress(), []
    for done, (stage, workload, settings, training) in enumerate(jobs):
        show = functools.partial(progress.show, done / len(jobs))
        show(f"preparing {workload.name}")
        results.append(measure(stage.case(workload, settings, training), settings, show))
        progress.clear()
        print(f"\n{table(results[-1], args.dtype)}", flush=True)
    if args.json:
        write_json(args.json, machine, args.dtype, results)
    if args.plot:
        write_plot(args.plot, machine, args.dtype, results)
    rows = [one for case in results for one in case["contenders"]]
    for name in sorted(set(args.peers or ()) - {one["name"] for one in rows}):
        print(f"{name} has no row for this stage, pass, device and dtype", file=sys.stderr)
    failed = {one["name"] for one in rows if "unavailable" in one}
    return int(bool(failed & {OURS, *contenders}))
