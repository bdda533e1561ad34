"""Where chunks of rows are predicted: in this process, in a pool of processes, or on Dask.

RDKit holds the GIL, so threads would not help. On a CPU each process also runs the models, on one
thread. With a GPU the processes only parse and collate, and this process runs the models.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import torch

from ..io.row import Row
from .predictor import Predictions, Predictor

_predictor: Predictor  # set in each process of a pool


@dataclass
class Workers:
    predictor: Predictor
    submit: Callable[[Callable[[Predictor], Any]], Any] | None = None
    """Returns a future of `function(predictor)`. Without it, the caller does all the work."""
    count: Callable[[], int] = lambda: 0
    only_prepare: bool = False

    def start(self, rows: list[Row], with_states: bool) -> Callable[[], Predictions]:
        """Starts on a chunk, and returns a function that waits for its predictions."""
        if self.submit is None:
            return lambda: self.predictor.predict(rows, with_states)
        if self.only_prepare:
            prepared = self.submit(methodcaller("prepare", rows))
            return lambda: self.predictor.run(prepared.result(), with_states)
        return self.submit(methodcaller("predict", rows, with_states)).result


@contextmanager
def local_workers(predictor: Predictor, size: int) -> Iterator[Workers]:
    if size < 2:
        yield Workers(predictor)
        return
    pool = ProcessPoolExecutor(size, initializer=_start_process, initargs=(predictor,))
    try:
        on_gpu = predictor.device.type != "cpu"
        yield Workers(predictor, lambda f: pool.submit(_call_in_process, f), lambda: size, on_gpu)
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


def _call_in_process(function: Callable[[Predictor], Any]) -> Any:
    return function(_predictor)


@contextmanager
def cluster_workers(predictor: Predictor, address: str) -> Iterator[Workers]:
    """A `dask.distributed` cluster. Dask runs a task again if its worker dies."""
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        hint = "--scheduler needs Dask: pip install 'graphormer-fast[cluster]'"
        raise ImportError(hint) from error
    with Client(address, set_as_default=False) as client:
        # As the result of a task, the predictor is sent to each worker once. Unlike scattered
        # data, it is also restored if the workers that hold it die.
        remote = client.submit(lambda same: same, predictor, pure=False)
        try:
            yield Workers(
                predictor,
                lambda function: client.submit(function, remote, pure=False),
                lambda: sum(client.nthreads().values()),
            )
        except (KilledWorker, CancelledError) as error:
            raise OSError(
                f"the cluster failed; the same command goes on from the finished chunks: {error}"
            ) from None
