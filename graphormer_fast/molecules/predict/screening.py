"""Predicts files of any size. After a kill, the same call goes on from the finished chunks."""

import dataclasses
import functools
import json
import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ...atomic import locked, replacing, replacing_all
from ...progress import Progress
from ..io.files import MoleculeFile
from ..io.writers import write_embeddings, write_table
from .chunks import Chunk, cut_chunks, load_chunk, save_chunk
from .predictor import Predictions, Predictor
from .workers import Workers, cluster_workers, local_workers

MOST_LISTED = 10
# Inputs below this many bytes are done before other processes would have helped.
SMALL_INPUT = 2**15
_FINISHED_FILE = "finished.json"


@dataclass(frozen=True)
class Job:
    """One input file, how to read it, and where its results go."""

    source: Path
    output: Path
    embeddings: Path | None = None
    smiles_column: str | None = None
    delimiter: str | None = None
    encoding: str | None = None

    @property
    def folder(self) -> Path:
        """Where the finished chunks wait."""
        return self.output.with_name(f".{self.output.name}.chunks")

    @property
    def results(self) -> list[Path]:
        return [self.output, *filter(None, [self.embeddings])]


@dataclass
class Summary:
    rows: int = 0
    resumed: int = 0
    """Rows whose predictions an earlier run had finished."""
    refused: int = 0
    """Chunks that an earlier run left, but which are from another input or model."""
    failed: int = 0
    warned: int = 0
    errors: list[str] = field(default_factory=list)
    """The first few, each with its line number. So are `warnings`."""
    warnings: list[str] = field(default_factory=list)

    def add(self, chunk: Chunk, found: Predictions) -> None:
        errors, warnings = (
            [f"line {row.line}: {x}" for row, x in zip(chunk.rows, texts, strict=True) if x]
            for texts in (found.errors, found.warnings)
        )
        self.rows += len(chunk.rows)
        self.failed += len(errors)
        self.warned += len(warnings)
        self.errors = (self.errors + errors)[:MOST_LISTED]
        self.warnings = (self.warnings + warnings)[:MOST_LISTED]


def screen(
    predictor: Predictor, jobs: list[Job], scheduler: str | None = None
) -> Generator[tuple[Job, Summary | Exception], None, None]:
    """Runs the jobs here, or on the Dask scheduler at this address. Yields each one's outcome.

    A file that cannot be read costs only its own job. On a cluster, several jobs each run wholly
    on one worker, which must see the same paths; a single job is read here, and sent in chunks.
    """
    is_small = sum(job.source.stat().st_size for job in jobs) < SMALL_INPUT
    local = local_workers(predictor, 1 if is_small else torch.get_num_threads())
    all_succeeded = True
    with cluster_workers(predictor, scheduler) if scheduler else local as workers:
        if scheduler and workers.submit and len(jobs) > 1:
            futures = [workers.submit(functools.partial(_run_alone, job)) for job in jobs]
            outcomes = (future.result() for future in futures)
        else:
            outcomes = (_run(job, workers, Progress()) for job in jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            all_succeeded &= isinstance(outcome, Summary)
            yield job, outcome
    for job in jobs if all_succeeded else ():
        shutil.rmtree(job.folder, ignore_errors=True)


def _run_alone(job: Job, predictor: Predictor) -> Summary | Exception:
    return _run(job, Workers(predictor), Progress(enabled=False))


def _run(job: Job, workers: Workers, progress: Progress) -> Summary | Exception:
    """Leaves a record in the job's folder, by which a rerun skips it while others are missing."""
    record = job.folder / _FINISHED_FILE

    def state() -> str:
        found = (path.stat() for path in (job.source, *job.results) if path.exists())
        changes = [(x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in found]
        return repr((job, workers.predictor.fingerprint, changes))

    try:
        file = MoleculeFile(job.source, job.smiles_column, job.delimiter, job.encoding)
        with locked(job.folder, f"another run is writing {job.output}"):
            with suppress(FileNotFoundError):
                before, counts = json.loads(record.read_bytes())
                if before == state():
                    return Summary(**counts | {"resumed": counts["rows"], "refused": 0})
            source = job.source.stat()
            summary, names = _predict_chunks(job, file, workers, progress)
            _write_results(job, file, workers.predictor, names, summary.rows)
            if job.source.stat().st_ctime_ns == source.st_ctime_ns:
                with replacing(record) as draft:
                    draft.write_text(json.dumps([state(), dataclasses.asdict(summary)]))
            for path in job.folder.glob("*.npz"):
                path.unlink()
            return summary
    except (ValueError, OSError) as error:
        return error
    finally:
        progress.clear()


def _predict_chunks(
    job: Job, file: MoleculeFile, workers: Workers, progress: Progress
) -> tuple[Summary, list[str]]:
    """Reads the input once, and saves each chunk that is missing. Returns all chunks' names."""
    predictor, with_states = workers.predictor, job.embeddings is not None
    finished = {path.name for path in job.folder.glob("*.npz")}
    summary, names = Summary(), []
    pending: deque[tuple[Chunk, Callable[[], Predictions] | None]] = deque()

    def finish_oldest() -> None:
        chunk, wait = pending.popleft()
        if wait is None:
            found = load_chunk(job.folder / chunk.name)[1]
            summary.resumed += len(chunk.rows)
        else:
            save_chunk(job.folder, chunk, found := wait())
        summary.add(chunk, found)
        progress.show(file.fraction_read, f"{summary.rows:,} rows")

    for chunk in cut_chunks(file, predictor.configs, f"{predictor.fingerprint} {with_states}"):
        names.append(chunk.name)
        is_new = chunk.name not in finished
        pending.append((chunk, workers.start(chunk.rows, with_states) if is_new else None))
        backlog = 2 * workers.count()  # keeps all workers busy
        while len(pending) > backlog:
            finish_oldest()
    while pending:
        finish_oldest()
    summary.refused = len(finished.difference(names))
    return summary, names


def _write_results(
    job: Job, file: MoleculeFile, predictor: Predictor, names: list[str], rows: int
) -> None:
    def chunks() -> Iterator[tuple[list[list[str]], Predictions]]:
        return (load_chunk(job.folder / name) for name in names)

    with replacing_all(*job.results) as drafts:
        blocks = ((cells, predictor.values(found)) for cells, found in chunks())
        write_table(drafts[0], file.columns, predictor.columns.digits, blocks, file.types)
        if job.embeddings:
            width = sum(config.embedding_dim for config in predictor.configs)
            write_embeddings(drafts[1], (rows, width), (found.states for _, found in chunks()))
