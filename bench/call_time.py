"""Python's time in one call of `gf.attention` on the Triton route, with Triton's launches cut out.

It needs no GPU. Without flags it uses public names alone, so that it also times other versions.
"""

import argparse
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

import graphormer_fast as gf

CALLS = 300


def chain(nodes: int) -> dict[str, Any]:
    bonds = np.stack([np.arange(nodes - 1), np.arange(1, nodes)])
    return {"node_feat": np.zeros((nodes, 1), int), "edge_index": np.hstack([bonds, bonds[::-1]])}


def in_a_layer(operands: list[Tensor], batch: gf.GraphBatch, training: bool) -> Callable[[], Any]:
    from graphormer_fast.kernels.attention import launch

    *qkv, table = operands
    pairs, seed = launch.prepare(batch.layout, table), torch.tensor(1) if training else None
    return functools.partial(launch.forward, *qkv, pairs, seed, 0.1 * training, 1.0, training)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", action="store_true", help="the call that a fused layer makes")
    args = parser.parse_args()
    launches: list[float] = []

    def note(*arguments: Any, **options: Any) -> None:
        launches.append(time.perf_counter())

    triton.JITFunction.run = note
    # Triton is not to interpret, while the package takes CPU tensors as it does for that.
    triton.knobs.runtime.interpret = False
    os.environ["TRITON_INTERPRET"] = "1"
    generator, config = np.random.default_rng(0), gf.GraphormerConfig.preset("slim")
    graphs = [chain(nodes) for nodes in generator.integers(10, 38, 64)]
    batch = gf.collate(graphs, config)
    shapes = [(batch.num_tokens, 8, 10)] * 3 + [(batch.num_relations, 8)]
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]

    print("mode\tbatch\tlaunches\tus before the last launch\tus in all")
    for training, fresh in itertools.product((False, True), repeat=2):
        before, whole = [], []
        for _ in range(CALLS // 10 if fresh else CALLS):
            batch = gf.collate(graphs, config) if fresh else batch
            call = functools.partial(gf.attention, *operands, batch, 0.1 * training, None, "triton")
            timed = in_a_layer(operands, batch, training) if args.layer else call
            launches.clear()
            with torch.set_grad_enabled(training):
                start = time.perf_counter()
                timed()
                whole.append(time.perf_counter() - start)
            before.append(launches[-1] - start)
        times = (f"{1e6 * statistics.median(x):.1f}" for x in (before, whole))
        names = "training" if training else "inference", "new" if fresh else "used"
        print(*names, len(launches), *times, sep="\t")


if __name__ == "__main__":
    main()
