"""Trains a model on a file of molecules. Run the same command again to resume."""

import argparse
import json
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist

from ..config import PRESETS
from ..molecules.io.files import add_reader_flags
from . import common


def _amount(text: str) -> float:
    if math.isnan(value := float(text)) or value < 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("file", nargs="?", help="CSV, TSV or SDF (default: logP of RDKit's NCI sample)")
    add("--targets", nargs="+", metavar="COLUMN", help="an empty cell is a missing label")
    add("--output", type=Path, default=Path("runs/example"), metavar="DIR")
    add("--split", choices=["random", "scaffold"], default="random", help="80/10/10")
    add("--split-column", metavar="COLUMN", help="holds train, valid or test")
    add("--task", choices=["regression", "binary", "multiclass"], help="default: by the labels")
    add("--decimal", choices=[".", ","], default=".", metavar="MARK", help="the targets': . or ,")
    add("--limit", type=common.positive, help="use only the first rows")

    add = parser.add_argument_group("the model").add_argument
    add("--preset", choices=PRESETS, default="slim")
    add("--init", metavar="CHECKPOINT", help="fine-tune this model, with a new head")
    add("--config", type=json.loads, default={}, help='JSON overrides, such as {"dropout": 0.1}')
    add("--canonical", action=switch, default=True, help="make a molecule's spelling irrelevant")
    # Scripts shorten --targets to --target, so no other flag may begin with that.
    add("--names", action=switch, default=True, dest="target_names", help="store the targets'")
    add("--local-start", action="store_true", help="most heads begin by attending to near atoms")

    add = parser.add_argument_group("the training").add_argument
    add("--epochs", type=common.positive, default=5)
    add("--cpu-minutes", type=_amount, help="instead of --epochs; summed over the threads")
    add("--batch-size", type=common.positive, default=64, help="over all ranks")
    add("--optimizer", choices=["adamw", "soap"], default="adamw", help="of the linear maps")
    add("--lr", type=_amount, default=1e-3, help="the peak learning rate")
    add("--bias-lr", type=_amount, help="a peak of their own for the attention bias's tables")
    add("--warmup", type=_amount, default=0.1, help="as a share of all steps")
    add("--weight-decay", type=_amount, default=0.01)
    add("--clip", type=_amount, default=5.0, help="the largest gradient norm")
    add("--flag-steps", type=common.positive, default=1, help="above 1, FLAG's ascent steps")
    add("--flag-step-size", type=_amount, default=1e-3)
    add("--seed", type=int, default=0)
    add("--device", help="default: this process's GPU if there is one, or else cpu")
    add("--threads", type=common.positive, help="default: torch's choice")
    add_reader_flags(parser)


def _check(args: argparse.Namespace) -> None:
    problems = {
        "name the target columns with --targets": args.file and not args.targets,
        "--targets needs a file": args.targets and not args.file,
        "give --split or --split-column, not both": args.split != "random" and args.split_column,
        "--local-start would overwrite what --init has learnt": args.local_start and args.init,
        "--config must be a JSON object": not isinstance(args.config, dict),
        "--warmup must be at most 1": args.warmup > 1,
        "--seed must be 0 or more": args.seed < 0,
        f"--output {args.output} is not a folder": args.output.is_file(),
    }
    for message, found in problems.items():
        if found:
            raise ValueError(message)


def run(args: argparse.Namespace) -> int:
    _check(args)
    try:
        from ..molecules.train import train
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}: pip install 'graphormer-fast[train]'") from error
    if args.device is None:
        own_gpu = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
        args.device = own_gpu if torch.cuda.is_available() else "cpu"
    device = common.set_up_device(args)
    launched = "RANK" in os.environ
    if launched:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(args, device, leads=not launched or dist.get_rank() == 0)
    finally:
        if launched:
            dist.destroy_process_group()
    return 0
