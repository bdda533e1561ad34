"""The models that the Graphormer paper compares itself with, from PyG's layers.

All but GT-Wide have about the slim model's 500,000 parameters. They share their inputs, a sum
over the nodes and a small head, so that they differ in their layers alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import GCNConv, GENConv, GINEConv, MessagePassing, global_add_pool
from torch_geometric.utils import add_self_loops, scatter, softmax

# The number of values in each column of OGB's features.
ATOM_COLUMNS, BOND_COLUMNS = (119, 5, 12, 12, 10, 6, 6, 2, 2), (5, 6, 2)
EIGENVECTORS = 8


class Graphs(NamedTuple):
    """A batch, as one graph of many components."""

    atoms: Tensor
    bonds: Tensor
    edge_index: Tensor
    eigenvectors: Tensor
    owner: Tensor
    """Each node's graph."""


def add_eigenvectors(graph: dict[str, Any]) -> None:
    """GT's positions: the normalised Laplacian's lowest eigenvectors, after the trivial one."""
    nodes = graph["num_nodes"]
    adjacency = np.zeros((nodes, nodes))
    adjacency[tuple(graph["edge_index"])] = 1
    scale = adjacency.sum(1).clip(1) ** -0.5
    vectors = np.linalg.eigh(np.eye(nodes) - scale[:, None] * adjacency * scale)[1]
    padded = np.pad(vectors, [(0, 0), (0, EIGENVECTORS)])
    graph["eigenvectors"] = padded[:, 1 : 1 + EIGENVECTORS].astype(np.float32)


def collate(graphs: list[dict[str, Any]]) -> Graphs:
    """PyG's own collation would take a tenth of the smaller models' time."""
    sizes = np.array([graph["num_nodes"] for graph in graphs])
    starts = sizes.cumsum() - sizes
    atoms, bonds, eigenvectors = (
        np.concatenate([graph[key] for graph in graphs])
        for key in ("node_feat", "edge_feat", "eigenvectors")
    )
    edges = np.hstack([g["edge_index"] + start for g, start in zip(graphs, starts, strict=True)])
    owner = np.arange(len(graphs)).repeat(sizes)
    return Graphs(*map(torch.from_numpy, (atoms, bonds, edges, eigenvectors, owner)))


class Features(nn.Embedding):
    """The sum of one embedding per column, as a matmul: its backward pass is much faster."""

    def __init__(self, columns: tuple[int, ...], width: int) -> None:
        super().__init__(sum(columns), width)
        nn.init.normal_(self.weight, std=0.3)
        self.starts = torch.tensor([0, *columns[:-1]]).cumsum(0)

    def forward(self, features: Tensor) -> Tensor:
        present = torch.zeros(len(features), self.num_embeddings)
        return present.scatter_(1, features + self.starts, 1) @ self.weight


def mlp(width: int, hidden: int) -> nn.Module:
    layers = nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, width)
    return nn.Sequential(*layers)


class GcnLayer(nn.Module):
    """Kipf and Welling 2017, with a residual connection. It has no use for bond features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv, self.norm = GCNConv(width, width), nn.BatchNorm1d(width)

    def forward(self, x: Tensor, edges: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        return x + self.norm(self.conv(x, edge_index)).relu(), edges


class GinLayer(nn.Module):
    """Xu et al. 2019, with the bond features of Hu et al. 2020 and a residual connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = GINEConv(mlp(width, 2 * width), train_eps=True)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x: Tensor, edges: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        return x + self.norm(self.conv(x, edge_index, edges)).relu(), edges


class DeeperGcnLayer(nn.Module):
    """Li et al. 2020: softmax aggregation at a learnt temperature, after norm and activation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width)
        self.conv = GENConv(width, width, aggr="softmax", learn_t=True, num_layers=2)

    def forward(self, x: Tensor, edges: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        return x + self.conv(self.norm(x).relu(), edge_index, edges), edges


class GtBlock(nn.Module):
    """What follows GT's attention, for the nodes and for the edges alike."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.out = nn.Linear(width, width)
        self.ffn = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )
        self.first_norm, self.second_norm = nn.BatchNorm1d(width), nn.BatchNorm1d(width)

    def forward(self, states: Tensor, attended: Tensor) -> Tensor:
        states = self.first_norm(states + self.out(attended))
        return self.second_norm(states + self.ffn(states))


class GtLayer(nn.Module):
    """Dwivedi and Bresson 2021: attention to the neighbours, whose scores are also edge states.

    PyG's `TransformerConv` is another paper's layer, which keeps no edge states.
    """

    def __init__(self, width: int, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.e = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.node_block, self.edge_block = GtBlock(width), GtBlock(width)

    def forward(self, x: Tensor, edges: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        source, target = edge_index
        shape = (self.heads, x.shape[1] // self.heads)
        products = self.q(x).index_select(0, target) * self.k(x).index_select(0, source)
        products = products * self.e(edges) * shape[1] ** -0.5
        scores = products.unflatten(1, shape).sum(2, keepdim=True).clamp(-5, 5)
        values = self.v(x).index_select(0, source).unflatten(1, shape)
        messages = (softmax(scores, target, num_nodes=len(x)) * values).flatten(1)
        attended = scatter(messages, target, dim_size=len(x))
        return self.node_block(x, attended), self.edge_block(edges, products)


class ExpcLayer(MessagePassing):
    """Yang et al. 2020: each message is expanded by several coefficients, and passes through a
    ReLU before the sum."""

    def __init__(self, width: int, expansion: int = 4) -> None:
        super().__init__(aggr="add")
        self.coefficients = nn.Linear(2 * width, expansion)
        self.reduce = nn.Linear(expansion * width, width)
        self.after = nn.Sequential(mlp(width, width), nn.BatchNorm1d(width))

    def forward(self, x: Tensor, edges: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        edge_index, looped = add_self_loops(edge_index, edges, fill_value=0.0, num_nodes=len(x))
        return x + self.after(self.propagate(edge_index, x=x, edges=looped)).relu(), edges

    def message(self, x_i: Tensor, x_j: Tensor, edges: Tensor) -> Tensor:
        sent = x_j + edges
        coefficients = self.coefficients(torch.cat([x_i, sent], 1)).tanh()
        return self.reduce((coefficients[:, :, None] * sent[:, None]).flatten(1)).relu()


class Network(nn.Module):
    """Gives [graphs, 1]: the standardized target."""

    def __init__(
        self,
        layer: Callable[[int], nn.Module],
        depth: int,
        width: int,
        virtual_node: bool = False,
    ) -> None:
        super().__init__()
        self.atoms, self.bonds = Features(ATOM_COLUMNS, width), Features(BOND_COLUMNS, width)
        self.positions = nn.Linear(EIGENVECTORS, width) if layer is GtLayer else None
        self.layers = nn.ModuleList(layer(width) for _ in range(depth))
        self.virtual_updates = nn.ModuleList(
            nn.Sequential(mlp(width, width), nn.BatchNorm1d(width), nn.ReLU())
            for _ in range((depth - 1) * virtual_node)
        )
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, graphs: Graphs, _perturb: None = None) -> Tensor:
        x, edges, owner = self.atoms(graphs.atoms), self.bonds(graphs.bonds), graphs.owner
        virtual = x.new_zeros(int(owner[-1]) + 1, x.shape[1])
        if self.positions is not None:
            # An eigenvector's sign is arbitrary, so training flips it.
            signs = torch.randn(len(virtual), EIGENVECTORS).sign()[owner] if self.training else 1
            x = x + self.positions(graphs.eigenvectors * signs)
        for i, layer in enumerate(self.layers):
            if self.virtual_updates:
                x = x + virtual.index_select(0, owner)
            if i < len(self.virtual_updates):
                virtual = self.virtual_updates[i](global_add_pool(x, owner) + virtual)
            x, edges = layer(x, edges, graphs.edge_index)
        return self.head(global_add_pool(self.norm(x), owner) / 10)


COMPARATORS = {
    "GCN": partial(Network, GcnLayer, 16, 168),
    "GIN-VN": partial(Network, GinLayer, 5, 128, virtual_node=True),
    "DeeperGCN-VN": partial(Network, DeeperGcnLayer, 12, 80, virtual_node=True),
    "GT": partial(Network, GtLayer, 10, 64),
    "GT-Wide": partial(Network, GtLayer, 4, 192),
    "ExpC": partial(Network, ExpcLayer, 5, 128),
}
