"""Adds a model's predictions to the rows of a file. Run the same command again to resume."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from ..frozen.packing import PRECISIONS
from ..molecules.io.text import COMPRESSIONS
from ..molecules.io.writers import check_table_name
from ..molecules.predict.predictor import Predictor
from ..molecules.predict.screening import Job, Summary, screen
from . import common

_MEANINGS = {
    "multi_label_classification": "probabilities (sigmoid)",
    "single_label_classification": "probabilities (softmax)",
}
# What checkpoints and training runs consist of.
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".pt", ".png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="FILE", help="CSV, TSV, .smi, SDF, Parquet or .xlsx")
    add(
        "--model",
        required=True,
        action="append",
        metavar="PATH",
        help="train's output folder, a checkpoint or a hub id; repeat it to average several",
    )
    add(
        "--output",
        required=True,
        type=Path,
        metavar="OUT",
        help="a .csv, .tsv or .parquet file; for several inputs, a folder",
    )
    add("--embeddings", type=Path, metavar="FILE.npy", help="also save each row's VNode state")
    add("--precision", choices=PRECISIONS, default="fp32", help="of the layers' matmuls")
    add("--dialect", help="the rule that a checkpoint was trained with; see docs/checkpoints.md")
    add("--batch-size", type=common.positive, default=64, help="the most molecules in one batch")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster, such as tcp://node:8786")
    common.add_device_flags(parser)
    common.add_reader_flags(parser)


def _jobs(args: argparse.Namespace) -> list[Job]:
    """With several inputs, or a folder as --output, each input's results are named after it."""
    in_folders = len(args.files) > 1 or args.output.is_dir()
    jobs = []
    for source in args.files:
        output, embeddings = args.output, args.embeddings
        if in_folders:
            if output.suffix.lower() in (".csv", ".tsv", *COMPRESSIONS) and not output.is_dir():
                raise ValueError(f"each input gets its own output, so {output} must be a folder")
            name = Path(source.stem if source.suffix.lower() in COMPRESSIONS else source.name)
            output /= name.stem + (".parquet" if name.suffix == ".parquet" else ".csv")
            embeddings = embeddings and embeddings / f"{name.stem}.npy"
        # A cluster's workers have their own working directory.
        paths = source.absolute(), output.absolute(), embeddings and embeddings.absolute()
        job = Job(*paths, args.smiles_column, args.delimiter, args.encoding)
        for path in job.results if in_folders else ():
            path.parent.mkdir(parents=True, exist_ok=True)
        jobs.append(job)
    return jobs


def _model_files(source: str) -> list[Path]:
    path = Path(source).expanduser()
    folder = path.parent if path.is_file() else path
    patterns = ("*", "model/*", "member_*/*", "member_*/model/*")
    beside = (file for pattern in patterns for file in folder.glob(pattern))
    return [path, *(file for file in beside if file.suffix in _MODEL_SUFFIXES)]


def _identity(path: Path) -> object:
    """Equal for all names of one file, be they symbolic or hard links."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()


def _check_paths(jobs: list[Job], models: list[str]) -> None:
    taken = {_identity(job.source): f"the input {job.source}" for job in jobs}
    for source in models:
        files = map(_identity, _model_files(source))
        taken |= dict.fromkeys(files, f"a file of the model {source}")
    for job in jobs:
        check_table_name(job.output)
        for flag, path in zip(("--output", "--embeddings"), job.results, strict=False):
            common.check_writable(flag, path)
            if _identity(path) in taken:
                raise ValueError(f"{flag} {path} would overwrite {taken[_identity(path)]}")
            taken[_identity(path)] = f"the {flag} of {job.source}"


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends the process at once, which would leave half-written drafts."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            undo.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield


def _report(job: Job, summary: Summary) -> None:
    for prefix, first, count in (
        ("warning: ", summary.warnings, summary.warned),
        ("", summary.errors, summary.failed),
    ):
        for line in first + [f"and {count - len(first):,} more"] * (count > len(first)):
            print(prefix + line, file=sys.stderr)
    if summary.refused:
        print(
            f"refused {summary.refused:,} earlier chunks, since the input or the model has changed"
        )
    resumed = f" An earlier run had finished {summary.resumed:,}." if summary.resumed else ""
    print(
        f"{job.output}: {summary.rows:,} rows, {summary.rows - summary.failed:,} predicted, "
        f"{summary.failed:,} failed.{resumed}",
        flush=True,
    )


def run(args: argparse.Namespace) -> int:
    jobs = _jobs(args)
    _check_paths(jobs, args.model)
    # With a cluster, the device is the workers'.
    device = args.device if args.scheduler else common.set_up_device(args)
    predictor = Predictor(
        args.model, args.precision, device, batch_size=args.batch_size, dialect=args.dialect
    )
    status = 0
    with _exiting_on_sigterm(), closing(screen(predictor, jobs, args.scheduler)) as outcomes:
        for job, outcome in outcomes:
            if isinstance(outcome, Summary):
                _report(job, outcome)
            else:
                print(f"graphormer-fast: error: {outcome}", file=sys.stderr)
            if not isinstance(outcome, Summary) or outcome.failed == outcome.rows > 0:
                status = 2
    if status == 0:
        meaning = _MEANINGS.get(str(predictor.configs[0].problem_type), "the model's outputs")
        count = len(predictor.configs)
        print(f"Predictions are {meaning}{f', as the mean of {count} models' * (count > 1)}.")
    return status
