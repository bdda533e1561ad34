"""Writes a file's rows with a model's predictions for their molecules."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..atomic import replacing_all
from ..checkpoints import MODEL_FOLDER
from ..frozen.freezing import freeze
from ..frozen.packing import PRECISIONS
from ..model import Graphormer
from ..molecules.ensemble import check_alike
from ..molecules.io.files import MoleculeFile, add_reader_flags
from ..molecules.predict import predict_chunks
from ..molecules.writers import embedding_writer, table_writer
from ..progress import Progress
from . import common

_MOST_LISTED = 10
_MEANINGS = {
    "multi_label_classification": "probabilities (sigmoid)",
    "single_label_classification": "probabilities (softmax)",
}
# What checkpoints and training runs consist of.
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".pt", ".png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, help="CSV, TSV, .smi or SDF, compressed or not")
    add(
        "--model",
        required=True,
        action="append",
        metavar="PATH",
        help="train's output folder, a checkpoint or a hub id; repeat it to average several",
    )
    add("--output", required=True, type=Path, metavar="OUT", help=".csv or .tsv, with .gz or not")
    add("--embeddings", type=Path, metavar="FILE.npy", help="also save the VNode states")
    add("--precision", choices=PRECISIONS, default="fp32", help="of the layers' products on a CPU")
    add("--dialect", help="overrides the checkpoint's")
    add("--batch-size", type=common.positive, default=64)
    common.add_device_flags(parser)
    add_reader_flags(parser)


def _model_files(source: str) -> list[Path]:
    path = Path(source).expanduser()
    folder = path.parent if path.is_file() else path
    beside = [*folder.glob("*"), *folder.glob(f"{MODEL_FOLDER}/*")]
    return [path, *(file for file in beside if file.suffix in _MODEL_SUFFIXES)]


def _check_paths(args: argparse.Namespace) -> None:
    taken = {args.file: "the input"}
    for source in args.model:
        taken |= dict.fromkeys(_model_files(source), f"a file of the model {source}")
    for flag, path in (("--output", args.output), ("--embeddings", args.embeddings)):
        if path is None:
            continue
        common.check_writable(flag, path)
        for other, what in taken.items():
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else path.resolve() == other.resolve():
                raise ValueError(f"{flag} {path} would overwrite {what}")
        taken[path] = flag


def _load(source: str, args: argparse.Namespace, device: torch.device) -> Any:
    if device.type != "cpu" and args.precision != "fp32":
        raise ValueError(f"--precision {args.precision} needs --device cpu")
    overrides = {"dialect": args.dialect} if args.dialect else {}
    model = Graphormer.from_pretrained(source, **overrides)
    return freeze(model, args.precision) if device.type == "cpu" else model.to(device)


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By default it ends the process at once, and the half-written files would stay."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            undo.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield


@dataclass
class _Messages:
    """All are counted, and the first few kept."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, messages: list[str]) -> None:
        self.count += len(messages)
        self.first = (self.first + messages)[:_MOST_LISTED]

    def show(self, prefix: str) -> None:
        more = [f"and {self.count - _MOST_LISTED:,} more"] if self.count > _MOST_LISTED else []
        for line in self.first + more:
            print(prefix + line, file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    _check_paths(args)
    device = common.set_up_device(args)
    file = MoleculeFile.from_flags(args.file, args)
    models = [_load(source, args, device) for source in args.model]
    configs = [model.config for model in models]
    check_alike(args.model, configs)

    progress, rows, failures, warned = Progress(), 0, _Messages(), _Messages()
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(_exiting_on_sigterm())
        temporaries = enter(replacing_all(*filter(None, (args.output, args.embeddings))))
        write_rows = enter(table_writer(temporaries[0], args.output, file.columns, configs))
        if args.embeddings:
            width = sum(config.embedding_dim for config in configs)
            write_states = enter(embedding_writer(temporaries[1], width))
        stack.callback(progress.clear)
        for chunk in enter(closing(predict_chunks(file, models, device, args.batch_size))):
            write_rows(chunk)
            if args.embeddings:
                write_states(chunk.states)
            errors = zip(chunk.rows, chunk.errors, strict=True)
            failures.add([f"line {row.line}: {error}" for row, error in errors if error])
            warned.add(chunk.warnings)
            rows += len(chunk.rows)
            progress.show(chunk.fraction_read, f"{rows:,} rows")
    warned.show("warning: ")
    failures.show("")
    meaning = _MEANINGS.get(str(configs[0].problem_type), "the model's outputs")
    averaged = f", as the mean of {len(models)} models" if len(models) > 1 else ""
    print(
        f"{args.output}: {rows:,} rows, {rows - failures.count:,} predicted, "
        f"{failures.count:,} failed. Predictions are {meaning}{averaged}."
    )
    return 2 if failures.count == rows > 0 else 0
