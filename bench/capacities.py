"""How much of a shuffled epoch is spare under 1, 2, 4 or 6 capacities, and under padding."""

import argparse
import contextlib

import numpy as np

import graphormer_fast as gf
from graphormer_fast.molecules.io.files import MoleculeFile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="molecules")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 2, 4, 6])
    args = parser.parse_args()
    config, graphs = gf.GraphormerConfig.preset("slim"), []
    for row in MoleculeFile(args.file):
        with contextlib.suppress(ValueError):
            graphs.append(row.graph())
    shuffled = [graphs[index] for index in np.random.default_rng(1).permutation(len(graphs))]

    print(f"{len(graphs)} molecules. The ratios are to the real tokens and pairs.")
    print("batch size\tcapacities\ttokens\tpairs\tbatches that take each")
    for size in args.batch_sizes:
        epoch = [shuffled[i : i + size] for i in range(0, len(graphs), size)]
        batches = [gf.collate(some, config) for some in epoch]
        real = np.sum([(batch.num_tokens, len(batch.relation_ids)) for batch in batches], 0)

        def show(name: object, shapes: list[tuple[int, int]], uses: object = "") -> None:
            ratios = (f"{ratio:.2f}" for ratio in np.sum(shapes, 0) / real)  # noqa: B023
            print(size, name, *ratios, uses, sep="\t", flush=True)  # noqa: B023

        sides = [(len(batch), int(batch.sizes.max())) for batch in batches]
        show("padded", [(count * side, count * side**2) for count, side in sides])
        for steps in args.steps:
            ladder = gf.Capacity.ladder(graphs, config, size, steps)
            taken = [gf.collate(some, config, capacity=ladder).capacity for some in epoch]
            uses = [taken.count(capacity) for capacity in ladder]
            show(steps, [(c.graphs + c.nodes, c.pairs) for c in taken], uses)


if __name__ == "__main__":
    main()
