"""One comparison: a piece of work, and the contenders that do it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..config import GraphormerConfig
from .workloads import Workload

OURS = "graphormer_fast"
OURS_REPLAYED = "cuda-graph"
DROPOUT = 0.1
# The largest relative error that a contender's output may have.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.int8: 0.15}


@dataclass
class Settings:
    """How a case is built and timed. Most fields are the command's flags of the same name."""

    config: GraphormerConfig
    device: torch.device
    dtype: torch.dtype = torch.float32
    backend: str = "auto"
    peers: Collection[str] | None = None
    """The rows to time beside ours, or None for all."""
    seconds: float = 3.0
    dropout: float = DROPOUT
    with_collation: bool = False
    cold: bool = False
    pair_bias: bool = False
    contenders: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)
    """The user's own attention functions, by name."""

    @property
    def gpu_rows(self) -> bool:
        """Whether a GPU's rows are built. Triton's interpreter rehearses them on a CPU."""
        return self.device.type == "cuda" or self.backend == "triton"


class Unavailable(Exception):
    """Says why a contender cannot take part."""


@dataclass
class Contender:
    run: Callable[[], Any]
    """Does the work on all of the workload's batches."""
    error: float | None
    """The relative error against the reference, or None if there is no result to compare."""
    note: str = ""
    peer: bool = True
    """False for this package in any of its forms, and for the matmuls alone."""
    own_threads: bool = False
    """Whether it computes on other threads than torch's."""
    replayed: bool = False
    """Whether `run` replays CUDA graphs."""


# By name, the function that prepares a contender's inputs and checks its output.
Builders = dict[str, Callable[[], Contender]]


@dataclass
class Case:
    stage: str
    work: str
    workload: Workload
    shape: str
    flops: float
    """The FLOPs of the matmuls on real tokens and pairs, over all batches."""
    contenders: Builders
    training: bool = False


def in_turn(calls: Iterable[Callable[[], Any]]) -> Callable[[], None]:
    """One function that makes the calls in order, freeing each result before the next call."""
    listed = list(calls)

    def run() -> None:
        for call in listed:
            call()

    return run
