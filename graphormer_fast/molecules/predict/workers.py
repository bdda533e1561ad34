"""Where chunks of rows are predicted: in this process, in a pool of processes, or on Dask.

RDKit holds the GIL, so threads would not help. On a CPU each process also runs the models, on one
thread. With a GPU the processes only parse and collate, and this process runs the models.
"""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from ..io.row import Row
from .predictor import Predictions, Predictor, Prepared

_predictor: Predictor  # set in each process of a pool


class Workers:
    """The base class does all the work in the calling process."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def backlog(self) -> int:
        """How many chunks to submit beyond the one that is awaited, to keep all workers busy."""
        return 0

    def submit(self, rows: list[Row], with_states: bool) -> Callable[[], Predictions]:
        """Starts on a chunk, and returns a function that waits for its predictions."""
        return lambda: self.predictor.predict(rows, with_states)


class _Pool(Workers):
    def __init__(self, predictor: Predictor, pool: ProcessPoolExecutor, size: int) -> None:
        self.predictor, self._pool, self._size = predictor, pool, size

    def backlog(self) -> int:
        return 2 * self._size

    def submit(self, rows: list[Row], with_states: bool) -> Callable[[], Predictions]:
        if self.predictor.device.type == "cpu":
            return self._pool.submit(_predict, rows, with_states).result
        prepared = self._pool.submit(_prepare, rows)
        return lambda: self.predictor.run(prepared.result(), with_states)


@contextmanager
def local_workers(predictor: Predictor, processes: int) -> Iterator[Workers]:
    if processes < 2:
        yield Workers(predictor)
        return
    pool = ProcessPoolExecutor(processes, initializer=_start_process, initargs=(predictor,))
    try:
        yield _Pool(predictor, pool, processes)
    except BrokenExecutor:
        raise OSError(
            "a worker process died, perhaps for lack of memory. The same command goes on from the "
            "finished chunks, and needs less memory with fewer --threads"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_process(predictor: Predictor) -> None:
    global _predictor
    _predictor = predictor
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with(parent: Any) -> None:
        """If the parent is killed, its pool's processes would wait for work forever."""
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()


def _predict(rows: list[Row], with_states: bool) -> Predictions:
    return _predictor.predict(rows, with_states)


def _prepare(rows: list[Row]) -> Prepared:
    return _predictor.prepare(rows)


class Cluster(Workers):
    """A `dask.distributed` cluster. Dask runs a task again if its worker dies."""

    def __init__(self, predictor: Predictor, client: Any) -> None:
        self.predictor, self._client = predictor, client
        # As the result of a task, the predictor is sent to each worker once. Unlike scattered
        # data, it is also restored if the workers that hold it die.
        self._remote = client.submit(_identity, predictor, pure=False)

    def backlog(self) -> int:
        return 2 * sum(self._client.nthreads().values())

    def submit(self, rows: list[Row], with_states: bool) -> Callable[[], Predictions]:
        return self.start(functools.partial(_predict_with, rows, with_states)).result

    def start(self, function: Callable[[Predictor], Any]) -> Any:
        """A Dask future of `function(predictor)`."""
        return self._client.submit(function, self._remote, pure=False)


def _identity(predictor: Predictor) -> Predictor:
    return predictor


def _predict_with(rows: list[Row], with_states: bool, predictor: Predictor) -> Predictions:
    return predictor.predict(rows, with_states)


@contextmanager
def cluster_workers(predictor: Predictor, address: str) -> Iterator[Cluster]:
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        hint = "--scheduler needs Dask: pip install 'graphormer-fast[cluster]'"
        raise ImportError(hint) from error
    with Client(address, set_as_default=False) as client:
        try:
            yield Cluster(predictor, client)
        except (KilledWorker, CancelledError) as error:
            raise OSError(
                f"the cluster failed; the same command goes on from the finished chunks: {error}"
            ) from None
