"""Contenders replayed as CUDA graphs, which takes Python's time out of a comparison."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from .case import OURS, OURS_REPLAYED, Builders, Contender


def capture(step: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """A function that replays `step` on the tensors that it reads now, and refills its result.

    A CPU has no graphs, so a rehearsal there gets `step` itself.
    """
    if device.type != "cuda":
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # compilation and lazily built state must precede the capture
        # A failed capture spoils the device's generator, so let a synchronizing step fail here.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    def replay(_keep_alive: object = step) -> Any:
        graph.replay()
        return result

    return replay


def replayed_name(name: str) -> str:
    return OURS_REPLAYED if name == OURS else f"{name}-cuda-graph"


def replayed_rows(builders: Builders, device: torch.device) -> Builders:
    """For each contender, a second one that replays its work on all batches as one CUDA graph."""

    def build(name: str) -> Contender:
        eager = builders[name]()
        return dataclasses.replace(eager, run=capture(eager.run, device), replayed=True)

    return {replayed_name(name): functools.partial(build, name) for name in builders}
