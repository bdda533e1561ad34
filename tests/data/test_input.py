"""Users' graphs, good and bad, at every entry point that takes them."""

import copy
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.compat import fairseq, hf
from helpers import (
    assert_same_batch,
    make_graph,
    pair_arrays,
    path_graph,
    random_graphs,
    star_graph,
    tiny_config,
    tiny_model,
)

CONFIG = tiny_config()
GOOD = {
    "num_nodes": 3,
    "edge_index": [[0, 1], [1, 2]],
    "node_feat": [[1, 2], [3, 4], [5, 6]],
    "edge_feat": [[1, 0], [2, 1]],
}


def as_arrays(graph):
    """Well-formed integer fields as arrays, which the extension reads by itself."""
    return {
        name: np.array(value)
        if isinstance(value, list) and len({len(row) for row in value}) == 1
        else value
        for name, value in graph.items()
    }


ENTRIES = {
    "arrays": lambda graph: gf.collate([as_arrays(GOOD), as_arrays(graph)], CONFIG),
    "collate": lambda graph: gf.collate([GOOD, graph], CONFIG),
    "hf": lambda graph: hf.GraphormerDataCollator(on_the_fly_processing=True)([GOOD, graph]),
    "fairseq": lambda graph: fairseq.preprocess_item(SimpleNamespace(**graph, idx=1)),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    "change, message",
    [
        ({"edge_index": [[0, -1], [1, 2]]}, "edge_index has endpoint -1"),
        ({"edge_index": [[0, 1], [1, 3]]}, "edge_index has endpoint 3"),
        ({"edge_index": [[0, 1], [1, 2**32]]}, "edge_index has endpoint 4294967296"),
        ({"edge_index": [[0, 1], [1, 2**64]]}, "edge_index.* = 18446744073709551616 overflows"),
        ({"edge_index": np.array([[0, 1], [1, 2**63]], np.uint64)}, "edge_index.*overflows"),
        ({"edge_index": [[0, 1], [1]]}, "edge_index is ragged: row 1"),
        ({"edge_index": [[0, 1], [1, 2], [2, 0]]}, r"edge_index has shape \(3, 2\)"),
        ({"num_nodes": 4}, "node_feat has 3 rows, but num_nodes is 4"),
        ({"num_nodes": 0}, "num_nodes is 0"),
        ({"num_nodes": 2.5}, "num_nodes = 2.5"),
        ({"num_nodes": 10**9, "node_feat": None}, "num_nodes is 1000000000, above node_limit"),
        ({"edge_feat": [[1, 0]]}, "edge_feat has 1 rows, but edge_index has 2"),
        ({"node_feat": [[1, 2], [3], [5, 6]]}, "node_feat is ragged: row 1"),
        ({"node_feat": [[1, 2], [-3, 4], [5, 6]]}, r"node_feat\[1, 0\] = -3 is negative"),
        ({"node_feat": [[1, 2], [3, 4.5], [5, 6]]}, r"node_feat\[1, 1\] = 4.5 is not a whole"),
        ({"edge_feat": [[1, np.nan], [2, 1]]}, r"edge_feat\[0, 1\] = nan"),
        ({"edge_feat": [[512, 0], [2, 1]]}, r"edge_feat\[0, 0\] = 512 reaches the next column"),
        ({"node_feat": [[1, 2**40], [3, 4], [5, 6]]}, r"node_feat\[0, 1\] = \d+ is past the end"),
    ],
)
def test_errors_name_the_graph_the_field_and_the_value(entry, change, message):
    with pytest.raises(ValueError, match=f"graph 1: {message}"):
        ENTRIES[entry](GOOD | change)


@pytest.mark.parametrize("entry", ["collate", "hf"])
def test_graphs_must_agree_on_their_columns(entry):
    with pytest.raises(ValueError, match="graph 1: node_feat has 1 columns, but graph 0's has 2"):
        ENTRIES[entry](GOOD | {"node_feat": [1, 2, 3]})


def test_the_last_row_of_a_table_is_usable_and_the_next_is_not():
    config = tiny_config(num_atoms=10)
    lone = {"edge_index": [[], []], "node_feat": [8]}
    assert gf.collate([lone], config).node_rows.item() == 10
    with pytest.raises(ValueError, match="= 9 is past the end"):
        gf.collate([lone | {"node_feat": [9]}], config)


@pytest.mark.parametrize(
    "graphs", [GOOD, "CCO", 3, ["CCO"], [None], [GOOD | {"node_feat": list("abc")}]]
)
def test_wrong_types(graphs):
    with pytest.raises(TypeError):
        gf.collate(graphs, CONFIG)


def test_an_empty_batch():
    with pytest.raises(ValueError, match="empty"):
        gf.collate([], CONFIG)


def read_only(x):
    return np.broadcast_to(x, x.shape)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        torch.tensor,
        np.asfortranarray,
        read_only,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
        *(
            lambda x, t=t: x.astype(t)
            for t in ("i1", "u1", "i2", "i4", "u8", ">i8", "f2", "f8", "O")
        ),
    ],
)
def test_containers_and_dtypes_give_the_clean_result(convert):
    graphs = random_graphs(9, 1, 20)
    other = [{k: v if k == "num_nodes" else convert(v) for k, v in g.items()} for g in graphs]
    assert_same_batch(gf.collate(other, CONFIG), gf.collate(graphs, CONFIG))
    collator = hf.GraphormerDataCollator(on_the_fly_processing=True)
    torch.testing.assert_close(collator(other), collator(graphs))
    torch.testing.assert_close(
        hf.preprocess_item(other[0])["input_edges"], hf.preprocess_item(graphs[0])["input_edges"]
    )


def test_inputs_are_not_changed():
    graphs = random_graphs(9, 4)
    before = copy.deepcopy(graphs)
    gf.collate(graphs, CONFIG)
    np.testing.assert_equal(graphs, before)


def test_one_dimensional_and_missing_features():
    flat = GOOD | {"node_feat": [1, 1, 1], "edge_feat": [1, 1]}
    columns = GOOD | {"node_feat": [[1]] * 3, "edge_feat": None, "edge_attr": [[1]] * 2}
    bare = {"num_nodes": 3, "edge_index": GOOD["edge_index"]}
    for graph in (flat, bare):
        assert_same_batch(gf.collate([graph], CONFIG), gf.collate([columns], CONFIG))


def test_pyg_data_batch_and_loader():
    pyg = pytest.importorskip("torch_geometric")
    graphs = [graph | {"y": [float(i)]} for i, graph in enumerate(random_graphs(9, 1, 20))]
    data = [
        pyg.data.Data(
            *(torch.tensor(g[key]) for key in ("node_feat", "edge_index", "edge_feat", "y"))
        )
        for g in graphs
    ]
    expected = gf.collate(graphs, CONFIG)
    assert_same_batch(gf.collate(data, CONFIG), expected)
    assert_same_batch(gf.collate(next(iter(pyg.loader.DataLoader(data, 3))), CONFIG), expected)


def test_networkx():
    nx = pytest.importorskip("networkx")
    graph = nx.Graph()
    graph.add_nodes_from([("a", {"x": 4}), ("b", {"x": 5}), ("c", {"x": 6})])
    graph.add_edges_from([("a", "b", {"edge_attr": 1}), ("b", "c", {"edge_attr": 2})])
    plain = {
        "edge_index": [[0, 1, 1, 2], [1, 0, 2, 1]],
        "node_feat": [4, 5, 6],
        "edge_feat": [1, 1, 2, 2],
    }
    assert_same_batch(gf.collate([graph], CONFIG), gf.collate([plain], CONFIG))
    graph.add_node("d")
    with pytest.raises(ValueError, match="graph 0: node_feat is missing on 'd'"):
        gf.collate([graph], CONFIG)


def test_graphs_without_edges_work_in_any_position(molecules):
    model = tiny_model()
    methane, salt, other = molecules[0], molecules[1], molecules[5]
    as_lists = salt | {"edge_index": [[], []], "edge_feat": []}
    alone = torch.cat([model(gf.collate([g], CONFIG)) for g in (salt, methane, other)])
    torch.testing.assert_close(model(gf.collate([as_lists, methane, other], CONFIG)), alone)


def test_a_degree_past_the_table_names_the_option():
    with pytest.raises(ValueError, match=r"graph 1: node 0 has degree 599.*clamp_degrees=True"):
        gf.collate([path_graph(2), star_graph(600)], CONFIG)
    assert gf.collate([star_graph(600)], tiny_config(clamp_degrees=True)).in_degree_rows[0] == 511


@pytest.mark.parametrize("directed, incoming", [(False, [2, 0, 0]), (True, [0, 1, 1])])
def test_degrees(directed, incoming):
    fork = make_graph(3, [(0, 1), (0, 2)], both_ways=False)
    batch = gf.collate([fork], tiny_config(directed_degrees=directed))
    assert (batch.in_degree_rows - 1).tolist() == incoming
    assert (batch.out_degree_rows - 1).tolist() == [2, 0, 0]


def test_the_last_duplicate_edge_wins_with_one_warning():
    twice = {"num_nodes": 2, "edge_index": [[0, 0, 0], [1, 1, 1]], "edge_feat": [4, 5, 6]}
    with pytest.warns(UserWarning, match="graph 0 lists the edge 0 -> 1") as caught:
        batch = gf.collate([twice, twice], CONFIG)
    assert len(caught) == 1
    assert next(pair_arrays(batch))[1][0, 1, 0].item() == 6 + 3
    assert batch.out_degree_rows[0] == 1 + 1
    with pytest.warns(UserWarning, match="lists the edge"):
        assert hf.preprocess_item(twice)["attn_edge_type"][0, 1].item() == 6 + 2
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gf.collate([twice | {"edge_feat": [4, 4, 4]}], CONFIG)


def test_a_distance_past_the_table():
    with pytest.raises(ValueError, match=r"graph 1: distance 7 .*num_spatial = 8"):
        gf.collate([path_graph(7), path_graph(8)], tiny_config(num_spatial=8))


def test_the_node_limit_is_adjustable():
    assert CONFIG.node_limit >= 16384
    with pytest.raises(ValueError, match="node_limit = 4"):
        gf.collate([path_graph(5)], tiny_config(node_limit=4))


def test_labels_travel_with_their_graphs():
    batch = gf.collate([GOOD | {"y": [1.0, None]}, GOOD | {"labels": [2.0, 3.0]}], CONFIG)
    torch.testing.assert_close(batch.y, torch.tensor([[1, np.nan], [2, 3]]), equal_nan=True)
    with pytest.raises(ValueError, match="graph 1: y is missing"):
        gf.collate([GOOD | {"y": 1}, GOOD], CONFIG)


@pytest.mark.parametrize(
    "field, value",
    [
        ("embedding_dim", 30),
        ("embedding_dim", 4 * 257),
        ("num_attention_heads", 0),
        ("dropout", 1.5),
        ("dialect", "other"),
        ("activation_fn", "swirl"),
        ("multi_hop_max_dist", 129),
        ("num_trans_layers_to_freeze", 3),
        ("target_mean", [1.0]),
    ],
)
def test_an_impossible_config_names_the_field(field, value):
    with pytest.raises(ValueError, match=field):
        tiny_config(**{field: value})


def test_a_batch_from_another_config():
    with pytest.raises(ValueError, match="collated with dialect = 'hf'"):
        tiny_model()(gf.collate([GOOD], tiny_config(dialect="hf")))


@pytest.mark.parametrize("transform", ["ToSparseTensor", "ToDense"])
def test_edges_that_a_transform_moved_are_not_lost(transform):
    transforms = pytest.importorskip("torch_geometric.transforms")
    from torch_geometric.data import Data

    graph = Data(x=torch.ones(3, 1, dtype=torch.long), edge_index=torch.tensor([[0, 1], [1, 2]]))
    with pytest.raises(ValueError, match="graph 0 has its edges in adj"):
        gf.collate([getattr(transforms, transform)()(graph)], tiny_config())


def test_one_hot_features_get_a_hint():
    with pytest.raises(ValueError, match=r"graph 0: .*one-hot.*argmax"):
        gf.collate([{"x": np.eye(28)[[3, 5]], "edge_index": [[0], [1]]}], tiny_config())
