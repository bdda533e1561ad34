"""The paper's claims, with constructed weights, through the fused kernel."""

import pytest
import torch
from torch import nn

import graphormer_fast as gf
from helpers import adjacency_of, assert_close, make_graph, tiny_config, tiny_model

GRAPH = make_graph(7, [(0, 1), (0, 2), (0, 3), (1, 2), (3, 4), (4, 5), (4, 6), (5, 6), (2, 6)])
ADJACENCY = torch.tensor(adjacency_of(GRAPH))
WIDTH = 8
# A head per feature, so that each feature can choose its own neighbour.
CONFIG = tiny_config(embedding_dim=WIDTH, num_attention_heads=WIDTH)
BATCH = gf.collate([GRAPH], CONFIG)


def attend(x, visible, temperature=0.0):
    """Each node's output, where keys and values are `x` and each query is a constant."""
    module = gf.MultiheadAttention(CONFIG).requires_grad_(False)
    for projection in (module.k_proj, module.v_proj, module.out_proj):
        nn.init.eye_(projection.weight)
    module.q_proj.weight.zero_()
    module.q_proj.bias.fill_(temperature)
    table = torch.where(visible, 0.0, float("-inf"))[:, None].expand(-1, WIDTH)
    return module(torch.cat([torch.randn(1, WIDTH), x]), table, BATCH, backend="cpu")[1:]


def test_mean_over_neighbours_as_in_gcn():
    x = torch.randn(7, WIDTH)
    expected = ADJACENCY.float() @ x / ADJACENCY.sum(1, keepdim=True)
    assert_close(attend(x, BATCH.relation_distance == 1), expected)


def test_sum_over_neighbours_as_in_gin():
    """The centrality encoding supplies the degree. The paper leaves the product to the FFN."""
    features = gf.GraphNodeFeature(CONFIG).requires_grad_(False)
    for table in features.parameters():
        table.zero_()
    features.in_degree_encoder.weight[1:] = torch.arange(511.0)[:, None]
    x, degree = torch.randn(7, WIDTH), features(BATCH)[BATCH.node_tokens]
    assert_close(attend(x, BATCH.relation_distance == 1) * degree, ADJACENCY.float() @ x)


def test_max_over_neighbours_as_in_graphsage():
    x = torch.stack([torch.randperm(7) for _ in range(WIDTH)], 1).float()
    expected = torch.stack([x[neighbours].amax(0) for neighbours in ADJACENCY])
    assert_close(attend(x, BATCH.relation_distance == 1, temperature=50), expected)


def test_mean_readout_at_every_node():
    x = torch.randn(7, WIDTH)
    assert_close(attend(x, BATCH.relation_distance >= 0), x.mean(0).expand(7, -1))


def gap(first, second, spatial):
    """Between two graphs' readouts, without features and without the edge encoding."""
    model = tiny_model().requires_grad_(False)
    bias = model.encoder.graph_encoder.graph_attn_bias
    bias.edge_encoder.weight.zero_()
    bias.spatial_pos_encoder.weight.mul_(spatial)
    graphs = [{key: graph[key] for key in ("num_nodes", "edge_index")} for graph in (first, second)]
    batch = gf.collate(graphs, model.config)
    states = model.encode(batch)[batch.vnode_tokens]
    return (states[0] - states[1]).abs().max()


def circulant(nodes, *steps):
    return make_graph(nodes, [(i, (i + step) % nodes) for i in range(nodes) for step in steps])


@pytest.mark.parametrize(
    "graphs", [(circulant(6, 1), circulant(6, 2)), (circulant(11, 1, 2), circulant(11, 1, 3))]
)
def test_distances_separate_what_1wl_cannot(graphs):
    # Regular graphs of one size and degree keep a single colour under 1-WL.
    assert len({degree for graph in graphs for degree in adjacency_of(graph).sum(1)}) == 1
    assert gap(*graphs, spatial=True) > 1e-3
    assert gap(*graphs, spatial=False) < 1e-5


def test_distances_do_not_separate_strongly_regular_graphs():
    def cayley(steps):
        cells = [(i, j) for i in range(4) for j in range(4)]
        edges = [(4 * i + j, (i + a) % 4 * 4 + (j + b) % 4) for i, j in cells for a, b in steps]
        return make_graph(16, edges)

    rook, shrikhande = cayley([(0, 1), (0, 2), (1, 0), (2, 0)]), cayley([(0, 1), (1, 0), (1, 1)])
    assert gap(rook, shrikhande, spatial=True) < 1e-5
