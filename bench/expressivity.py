"""Which hard graphs an untrained Graphormer tells apart, for files in graph6 format."""

import argparse
from pathlib import Path
from typing import Any

import networkx as nx
import torch

import graphormer_fast as gf


def readouts(graphs: list[Any], spatial: bool) -> torch.Tensor:
    """The VNode's last states. All edges are alike, so the edge encoding is held at zero."""
    torch.manual_seed(0)
    model = gf.Graphormer(gf.GraphormerConfig.preset("slim", num_hidden_layers=4)).eval()
    bias = model.encoder.graph_encoder.graph_attn_bias
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("proj.weight", "fc1.weight", "fc2.weight")):
                parameter.normal_(std=0.15)
        bias.edge_encoder.weight.zero_()
        bias.spatial_pos_encoder.weight.normal_(std=2.0 * spatial)
        batch = gf.collate(graphs, model.config)
        return model.encode(batch)[batch.vnode_tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--pairs", action="store_true", help="compare lines 1 and 2, 3 and 4, ...")
    args = parser.parse_args()
    for file in args.files:
        graphs = nx.read_graph6(file)
        for spatial in (True, False):
            states = readouts(graphs, spatial)
            gaps = (states[:, None] - states).abs().amax(2)
            same = gaps < 2e-5  # rounding alone gives a few 1e-6
            if args.pairs:
                found = f"{int((~same.diagonal(1)[::2]).sum())} of {len(graphs) // 2} pairs"
            else:
                found = f"{len(same.unique(dim=0))} groups among {len(graphs)} graphs"
            margin = f"largest gap within {gaps[same].max():.0e}"
            if not same.all():
                margin += f", smallest between {gaps[~same].min():.0e}"
            print(f"{file.name}, spatial encoding {'on' if spatial else 'off'}: {found} ({margin})")


if __name__ == "__main__":
    main()
