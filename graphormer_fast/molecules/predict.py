"""Spreads a file's rows over the cores, and yields their predictions in order.

RDKit holds the GIL, so the work goes to processes. On a CPU each also runs the models, on one
thread: threads of the parent's would compete with them for the same cores.
"""

import itertools
import multiprocessing
import os
import threading
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..config import GraphormerConfig
from .ensemble import Chunk, featurise, predict
from .io.files import MoleculeFile


@dataclass(eq=False)
class _Chunks(IterableDataset[Any]):
    """Every worker reads the whole file, which is cheap, and takes every n-th chunk."""

    file: MoleculeFile
    configs: list[GraphormerConfig]
    cpu_models: list[Any]
    size: int

    def __iter__(self) -> Iterator[Chunk | ValueError]:
        worker = get_worker_info()
        share = (0, None, 1) if worker is None else (worker.id, None, worker.num_workers)
        rows = iter(self.file)
        chunks = iter(lambda: list(itertools.islice(rows, self.size)), [])
        try:
            for mine in itertools.islice(chunks, *share):
                chunk = featurise(mine, self.configs)
                chunk.fraction_read = self.file.fraction_read
                if self.cpu_models:
                    chunk = predict(chunk, self.cpu_models, torch.device("cpu"))
                yield chunk
        except ValueError as error:  # raised, the loader would bury it in a traceback
            yield error


def _unchanged(chunk: Any) -> Any:
    return chunk


def _end_with_parent(_worker: int) -> None:
    """The loader's own watch fails: an orphan waits forever to write into its full pipe."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def predict_chunks(
    file: MoleculeFile, models: list[Any], device: torch.device, batch_size: int
) -> Generator[Chunk, None, None]:
    on_cpu, cores = device.type == "cpu", torch.get_num_threads()
    chunks = sum(1 for _ in itertools.islice(file, 0, cores * batch_size, batch_size))
    workers = cores if chunks == cores > 1 else 0  # a short file is better served by threads
    source = _Chunks(file, [m.config for m in models], models if on_cpu else [], batch_size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        options: Any = {"collate_fn": _unchanged, "worker_init_fn": _end_with_parent}
        loader = iter(DataLoader(source, None, num_workers=workers, **options))
    try:
        for chunk in loader:
            if isinstance(chunk, ValueError):
                raise ValueError(*chunk.args)
            yield chunk if on_cpu else predict(chunk, models, device)
    finally:
        del loader  # ends the workers now; a traceback would keep them alive
