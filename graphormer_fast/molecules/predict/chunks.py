"""Cuts a file's rows into chunks, and keeps the finished chunks on disk.

A chunk's file is named by a digest of its rows and the models. So a later run finds exactly the
chunks that it would compute itself, and cannot mistake those of another input or model for them.
"""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...config import GraphormerConfig
from ..io.row import Row
from .predictor import Predictions

# A chunk takes a core a few seconds. Its size counts characters of SMILES, or lines of an SDF
# record, which are both about twice the atoms. For a large model, the weights limit it instead.
CHUNK_SIZE, _SIZE_TIMES_WEIGHTS = 2**16, 2**38
_SMALLEST_ROW = 16


class Chunk(NamedTuple):
    name: str
    rows: list[Row]
    """Without their cells, which the workers do not need."""
    cells: bytes
    """The rows' cells, as JSON."""


def cut_chunks(rows: Iterable[Row], configs: list[GraphormerConfig], salt: str) -> Iterator[Chunk]:
    """`salt` stands for all that the chunks' predictions depend on, apart from their rows."""
    weights = sum(6 * c.num_hidden_layers * c.embedding_dim**2 for c in configs)
    limit = min(CHUNK_SIZE, _SIZE_TIMES_WEIGHTS // max(weights, 1))
    taken, size = [], 0
    for row in rows:
        taken.append(row)
        size += max(row.molecule.count("\n") if row.is_sdf else len(row.molecule), _SMALLEST_ROW)
        if size >= limit:
            yield _chunk(taken, salt)
            taken, size = [], 0
    if taken:
        yield _chunk(taken, salt)


def _chunk(rows: list[Row], salt: str) -> Chunk:
    cells = json.dumps([row.cells for row in rows]).encode()
    rest = json.dumps([salt, *((row.line, row.molecule, row.problem) for row in rows)]).encode()
    bare = [Row(row.line, [], row.molecule, row.is_sdf, row.problem) for row in rows]
    return Chunk(f"{hashlib.sha256(cells + rest).hexdigest()[:32]}.npz", bare, cells)


def save_chunk(folder: Path, chunk: Chunk, found: Predictions) -> None:
    """Not with `atomic.replacing`, which would list this folder's many files for each one."""
    notes = json.dumps([found.errors, found.warnings]).encode()
    with (draft := folder / "draft").open("wb") as file:
        cells, texts = (np.frombuffer(text, np.uint8) for text in (chunk.cells, notes))
        np.savez(file, cells=cells, notes=texts, values=found.values, states=found.states)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / chunk.name)


def load_chunk(path: Path) -> tuple[list[list[str]], Predictions]:
    """The rows' cells and their predictions. The archive's checksums reveal a damaged file."""
    try:
        with np.load(path) as saved:
            cells, (errors, warnings) = (json.loads(saved[x].tobytes()) for x in ("cells", "notes"))
            return cells, Predictions(errors, warnings, saved["values"], saved["states"])
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
        raise ValueError(f"{path} is damaged; delete it and run again ({error})") from None
