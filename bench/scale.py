"""Time and memory on large graphs. Without flags: how both grow with graph and batch size.

An `.npz` holds `node_label`, `edge_index`, and each graph's start in `node_ptr` and `edge_ptr`.
"""

import argparse
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse import csgraph, csr_matrix

import graphormer_fast as gf
from graphormer_fast.benchmark.memory import peak_bytes
from graphormer_fast.benchmark.timing import seconds
from graphormer_fast.benchmark.workloads.graph_files import read_npz
from graphormer_fast.data.synthetic import random_molecule

CPU = torch.device("cpu")
CONFIG = gf.GraphormerConfig.preset(
    "slim", clamp_degrees=True, clamp_distances=True, directed_degrees=False
)


def cost(call: Callable[[], Any], repeats: int = 3) -> str:
    mebibytes = (peak_bytes(call, CPU) or 0) / 2**20
    return f"{1e3 * min(seconds(call, CPU) for _ in range(repeats)):,.1f} ms, {mebibytes:,.1f} MiB"


def report(name: str, graphs: list[Any]) -> None:
    model, batch = gf.Graphormer(CONFIG), gf.collate(graphs, CONFIG)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        model(batch).sum().backward()
        optimizer.step()

    print(f"{name}: collate {cost(lambda: gf.collate(graphs, CONFIG))}; training step {cost(step)}")


def against_scipy(graph: Mapping[str, Any]) -> None:
    n, edges = graph["num_nodes"], graph["edge_index"]
    adjacency = csr_matrix((np.ones(edges.shape[1]), tuple(edges)), (n, n))
    batch = gf.collate([graph], CONFIG)
    ours = batch.relation_distance[batch.relation_ids.long()].view(n + 1, n + 1)[1:, 1:]
    np.testing.assert_array_equal(ours, csgraph.shortest_path(adjacency, "D").clip(max=510))
    for method, unweighted in (("D", True), ("D", False), ("J", False)):  # the others are cubic
        call = functools.partial(csgraph.shortest_path, adjacency, method, unweighted=unweighted)
        print(f"SciPy, method {method}, unweighted={unweighted}: {cost(call, 2)}")
    report(f"{n} nodes", [graph])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graph", nargs=2, metavar=("FILE", "INDEX"), help="compare with SciPy")
    parser.add_argument(
        "--all", nargs="+", default=[], metavar="FILE", type=Path, help="collate every graph"
    )
    args = parser.parse_args()
    if args.graph:
        against_scipy(read_npz(Path(args.graph[0]))[int(args.graph[1])])
    for path in args.all:
        graphs = read_npz(path)
        starts = range(0, len(graphs), 32)
        pairs = sum(len(gf.collate(graphs[i : i + 32], CONFIG).relation_ids) for i in starts)
        print(f"{path.name}: collated {len(graphs):,} graphs with {pairs:,} pairs")
    if not args.graph and not args.all:
        generator = np.random.default_rng(0)
        for count, nodes in ((1, 400), (10, 400), (40, 400), (1, 4000)):
            graphs = [random_molecule(nodes, generator) for _ in range(count)]
            report(f"{count} x {nodes} nodes", graphs)


if __name__ == "__main__":
    main()
