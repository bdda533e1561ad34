"""The extension's paths against the golden files and numba."""

import numpy as np
import pytest

import graphormer_fast as gf
from graphormer_fast import algos
from graphormer_fast._native import C
from graphormer_fast.reference import paths
from helpers import (
    adjacency_of,
    assert_collates_like_reference,
    assert_same_batch,
    golden_graphs,
    make_graph,
    pair_arrays,
    path_graph,
    random_graph,
    star_graph,
    tiny_config,
)


@pytest.mark.parametrize("prefix", ["", "legacy_"])
def test_algos_equal_golden(isa, prefix):
    for graph in golden_graphs():
        distance, path = algos.floyd_warshall(adjacency_of(graph), legacy=bool(prefix))
        edges = algos.gen_edge_input(
            distance.max(), path, graph["attn_edge_type"], legacy=bool(prefix)
        )
        np.testing.assert_array_equal(distance, graph["distance"], strict=True)
        np.testing.assert_array_equal(path, graph[f"{prefix}path"], strict=True)
        np.testing.assert_array_equal(edges, graph[f"{prefix}edge_input"], strict=True)


@pytest.mark.parametrize("dialect, prefix", [("fairseq", ""), ("fairseq-legacy", "legacy_")])
@pytest.mark.parametrize("hops", [1, 5, 30])
def test_collate_equals_golden(dialect, prefix, hops):
    graphs = golden_graphs()
    batch = gf.collate(graphs, tiny_config(dialect=dialect, multi_hop_max_dist=hops))
    for graph, (distance, edges) in zip(graphs, pair_arrays(batch), strict=True):
        expected = graph[f"{prefix}edge_input"][:, :, :hops] + 1
        np.testing.assert_array_equal(distance, graph["distance"])
        np.testing.assert_array_equal(edges[:, :, : expected.shape[2]], expected)
        assert not edges[:, :, expected.shape[2] :].any()


@pytest.mark.parametrize("legacy", [False, True])
def test_numba_equals_golden(legacy):
    for graph in golden_graphs():
        distance, split = paths.floyd_warshall(adjacency_of(graph))
        edges = paths.path_edges(distance, split, graph["attn_edge_type"], distance.max(), legacy)
        np.testing.assert_array_equal(distance, graph["distance"])
        np.testing.assert_array_equal(edges, graph["legacy_" * legacy + "edge_input"])


@pytest.mark.parametrize(
    "options",
    [{}, {"dialect": "fairseq-legacy"}, {"edge_type": "single"}, {"multi_hop_max_dist": 2}],
)
def test_random_graphs_with_ties(isa, options):
    graphs = [random_graph(1 + seed % 70, seed, 1.5 + seed % 5) for seed in range(120)]
    assert_collates_like_reference(graphs, tiny_config(**options))


def shuffled_grid(side, seed):
    """Nearly every pair has many shortest paths."""
    names = np.random.default_rng(seed).permutation(side * side).reshape(side, side)
    across = np.stack([names[:, :-1], names[:, 1:]], -1).reshape(-1, 2)
    down = np.stack([names[:-1], names[1:]], -1).reshape(-1, 2)
    return make_graph(side * side, np.concatenate([across, down]), seed=seed)


@pytest.mark.parametrize("dialect", ["fairseq", "fairseq-legacy"])
def test_both_sides_of_the_switch_to_bfs(dialect):
    graphs = [random_graph(n, n + seed, 4) for n in (254, 255, 256, 257, 330) for seed in (0, 1)]
    graphs += [shuffled_grid(15, 0), shuffled_grid(18, 1), path_graph(255), path_graph(256)]
    assert_collates_like_reference(graphs, tiny_config(dialect=dialect, multi_hop_max_dist=12))


def test_split_nodes_equal_numba():
    graphs = [random_graph(40, 0), random_graph(300, 1), shuffled_grid(17, 2)]
    matrices = list(map(adjacency_of, graphs))
    for matrix, (distance, path) in zip(
        matrices, algos.floyd_warshall_batch(matrices), strict=True
    ):
        true_distance, split = paths.floyd_warshall(matrix)
        np.testing.assert_array_equal(distance, true_distance)
        np.testing.assert_array_equal(path, np.where(true_distance == 510, 510, split))


def test_distances_saturate_on_a_path_of_600():
    graph = path_graph(600)
    batch = assert_collates_like_reference([graph], tiny_config(clamp_distances=True))
    ((distance, edges),) = pair_arrays(batch)
    assert distance[0, 508:512].tolist() == [508, 509, 510, 510]
    assert edges[0, 509].all() and not edges[0, 510].any()


@pytest.mark.parametrize("graph", [star_graph(511, hub=510), path_graph(600)], ids=["star", "path"])
def test_node_510_is_an_ordinary_node(graph):
    adjacency = adjacency_of(graph)
    features = np.arange(adjacency.size).reshape(*adjacency.shape, 1)
    _, path = algos.floyd_warshall(adjacency)
    expected = paths.path_edges(*paths.floyd_warshall(adjacency), features, 3, False)
    np.testing.assert_array_equal(algos.gen_edge_input(3, path, features), expected)
    assert_collates_like_reference([graph], tiny_config(clamp_degrees=True, clamp_distances=True))


def test_ids_widen_when_nearly_every_pair_is_its_own_relation():
    graph = random_graph(300, 1, degree=8, types=500)
    batch = assert_collates_like_reference([graph], tiny_config())
    assert batch.relation_ids.element_size() == 4
    assert 2**16 < batch.num_relations <= len(batch.relation_ids)


def test_threads_do_not_change_the_batch(set_threads):
    graphs = [random_graph(n, n) for n in (400, 3, 90, 200, 1, 77)]
    set_threads(1)
    expected = gf.collate(graphs, tiny_config())
    set_threads(5)
    assert_same_batch(gf.collate(graphs, tiny_config()), expected)


def test_batched_edges_take_one_limit_or_many():
    graphs = golden_graphs()
    splits, features = ([graph[key] for graph in graphs] for key in ("path", "attn_edge_type"))
    own = algos.gen_edge_input_batch([g["distance"].max() for g in graphs], splits, features)
    short = algos.gen_edge_input_batch(1, splits, features)
    for graph, whole, first in zip(graphs, own, short, strict=True):
        np.testing.assert_array_equal(whole, graph["edge_input"])
        assert first.shape[2] == 1
        np.testing.assert_array_equal(first[:, :, : whole.shape[2]], whole[:, :, :1])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: algos.floyd_warshall(np.zeros((2, 3))), r"shape \(2, 3\)"),
        (lambda: algos.floyd_warshall(np.zeros((0, 0))), "needs a node"),
        (lambda: algos.floyd_warshall([[0, 2], [1, 0]]), r"\[0, 1\] = 2 is not 0 or 1"),
        (lambda: algos.floyd_warshall_batch([[[0]], [[0.5]]]), "graph 1.*0.5"),
        (lambda: algos.floyd_warshall(np.broadcast_to(0, (10**5,) * 2)), "node_limit"),
        (lambda: algos.gen_edge_input(-1, [[-1]], [[[0]]]), "max_dist = -1"),
        (lambda: algos.gen_edge_input(1, [[-1]], [[0]]), "edge_feat has shape"),
        (lambda: algos.gen_edge_input(1, [[-1, 7], [-1, -1]], np.ones((2, 2, 1))), r"\[0, 1\] = 7"),
        (lambda: algos.gen_edge_input(1, [[0, 0], [0, 0]], np.ones((2, 2, 1))), "legacy"),
    ],
)
def test_algos_refuse_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("shape, values", [((50_001, 3), 20), ((9_000, 15), 2), ((0, 4), 2)])
def test_rows_are_numbered_by_their_first_appearance(threads, shape, values):
    rows = np.random.default_rng(0).integers(values, size=shape) << 58
    seen = {}
    expected = [seen.setdefault(row.tobytes(), len(seen)) for row in rows]
    ids, first = C.intern_rows(rows, threads)
    assert ids.tolist() == expected
    assert first.tolist() == np.unique(expected, return_index=True)[1].tolist()
