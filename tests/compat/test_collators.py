import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from graphormer_fast.compat import fairseq, hf
from helpers import (
    GOLDEN_MODELS,
    golden_graphs,
    golden_model,
    path_graph,
    random_graphs,
    tiny_model,
    transformers_peer,
)


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        assert torch.equal(found[name].nan_to_num(), value.nan_to_num()), name


def pyg_like(graph, index):
    x, edge_index, edge_attr = (
        torch.tensor(graph[k]) for k in ("node_feat", "edge_index", "edge_feat")
    )
    y = torch.tensor([float(index)])
    return SimpleNamespace(x=x, edge_index=edge_index, edge_attr=edge_attr, y=y, idx=index)


@pytest.mark.parametrize("prefix", ["", "legacy_"])
def test_fairseq_items_equal_golden(prefix):
    for graph in golden_graphs():
        item = fairseq.preprocess_item(pyg_like(graph, 0), legacy=bool(prefix))
        np.testing.assert_array_equal(item.edge_input, graph[f"{prefix}edge_input"], strict=True)
        np.testing.assert_array_equal(item.attn_edge_type, graph["attn_edge_type"], strict=True)
        np.testing.assert_array_equal(item.spatial_pos, graph["distance"], strict=True)


@pytest.mark.parametrize("cap", [None, 5])
@pytest.mark.parametrize("name", GOLDEN_MODELS)
def test_fairseq_batches_equal_golden(name, cap):
    config, golden = golden_model(name)
    graphs = [pyg_like(graph, index) for index, graph in enumerate(golden_graphs())]
    items = [fairseq.preprocess_item(graph, multi_hop_max_dist=cap) for graph in graphs]
    batch = fairseq.collator(items, 512, config.multi_hop_max_dist, config.spatial_pos_max)
    assert batch["idx"].tolist() == batch["y"].tolist() == list(range(len(graphs)))
    assert_equal({name: batch[name] for name in golden["batch"]}, golden["batch"])


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("count", [1, None])
def test_fairseq_on_the_fly_equals_item_by_item(legacy, count):
    graphs = [pyg_like(graph, 7 + i) for i, graph in enumerate(golden_graphs()[:count])]
    items = [fairseq.preprocess_item(graph, legacy=legacy) for graph in graphs]
    found = fairseq.collator(graphs, 512, 5, 4, on_the_fly_processing=True, legacy=legacy)
    assert_equal(found, fairseq.collator(items, 512, 5, 4))


def test_fairseq_takes_pyg_data_and_changes_nothing():
    pyg = pytest.importorskip("torch_geometric")
    data = pyg.data.Data(**vars(pyg_like(path_graph(9), 4)))
    before = copy.deepcopy(data)
    item = fairseq.preprocess_item(data)
    item_before = copy.deepcopy(item)
    assert fairseq.collator([item], spatial_pos_max=2)["attn_bias"].isinf().any()
    torch.testing.assert_close(data.to_dict(), before.to_dict())
    torch.testing.assert_close(item.to_dict(), item_before.to_dict())


@pytest.mark.parametrize("raw", [False, True])
def test_fairseq_warns_of_each_graph_that_it_drops(raw):
    items = [pyg_like(path_graph(n), 10 + n) for n in (3, 9, 4)]
    items = items if raw else list(map(fairseq.preprocess_item, items))
    with pytest.warns(UserWarning, match="graph 1"):
        assert len(fairseq.collator(items, 5, on_the_fly_processing=raw)["x"]) == 2
    with pytest.warns(UserWarning) as caught:
        batch = fairseq.collator([*items, None], max_node=5, on_the_fly_processing=raw)
    assert "graph 1 (idx 19) has 9 nodes" in str(caught[0].message)
    assert "graph 3 is None" in str(caught[1].message)
    assert batch["y"].tolist() == [13, 14]


def test_hf_equals_live_transformers_on_1000_molecules(molecules):
    peer = transformers_peer()
    theirs = peer.module("collating")
    graphs = [peer.item(graph) | {"y": [0.5 * i]} for i, graph in enumerate(molecules)]
    for start in range(3, len(graphs), 4):
        some = graphs[start : start + 4] + (graphs[:3] if start == 3 else [])
        expected = [theirs.preprocess_item(dict(graph)) for graph in some]
        items = [hf.preprocess_item(graph) for graph in some]
        for item, truth in zip(items, expected, strict=True):
            assert item.keys() == truth.keys()
            for name, value in truth.items():
                assert np.asarray(item[name]).dtype == np.asarray(value).dtype, name
                assert np.array_equal(item[name], value), name
        from_their_items = hf.GraphormerDataCollator(8)(expected)
        batch = theirs.GraphormerDataCollator(8)(expected)
        assert_equal(from_their_items, batch)
        assert_equal(hf.GraphormerDataCollator(8, on_the_fly_processing=True)(some), batch)


def test_hf_without_features_equals_transformers():
    peer = transformers_peer()
    graph = peer.item(path_graph(6))
    expected = peer.module("collating").preprocess_item(dict(graph), keep_features=False)
    np.testing.assert_equal(hf.preprocess_item(graph, keep_features=False), expected)


def as_lists(item):
    """What a `datasets` table hands back."""
    return {name: np.asarray(value).tolist() for name, value in item.items()}


@pytest.mark.parametrize("order", [(0, 1, 5), (1, 5, 0), (5, 0, 1), (0,), (0, 0)])
def test_methane_and_salts_in_any_position(molecules, order):
    graphs = [molecules[i] | {"y": [1]} for i in order]
    expected = hf.GraphormerDataCollator(on_the_fly_processing=True)(graphs)
    assert_equal(hf.GraphormerDataCollator()([hf.preprocess_item(g) for g in graphs]), expected)
    listed = hf.GraphormerDataCollator()(
        [as_lists(hf.preprocess_item(as_lists(g))) for g in graphs]
    )
    if 5 in order:  # lists without an edge cannot show their number of columns
        assert_equal(listed, expected)
    dense = fairseq.collator([fairseq.preprocess_item(graph) for graph in graphs], 512, 510)
    assert torch.equal(dense["edge_input"], expected["input_edges"])
    model = tiny_model()
    theirs = transformers_peer().model(model.config, model.state_dict())
    del listed["labels"]
    capped = listed | {"input_edges": listed["input_edges"][:, :, :, :5]}
    assert theirs(**capped).logits.isfinite().all()


def test_capping_the_hop_axis(molecules):
    graphs = molecules[:8]
    whole = hf.GraphormerDataCollator(on_the_fly_processing=True)(graphs)
    assert whole["input_edges"].shape[3] == 510
    expected = whole | {"input_edges": whole["input_edges"][:, :, :, :5]}
    assert_equal(hf.GraphormerDataCollator(20, True, multi_hop_max_dist=5)(graphs), expected)
    items = [hf.preprocess_item(graph) for graph in graphs]
    assert_equal(hf.GraphormerDataCollator(multi_hop_max_dist=5)(items), expected)
    items = [hf.preprocess_item(graph, multi_hop_max_dist=5) for graph in graphs]
    assert_equal(hf.GraphormerDataCollator()(items), expected)


def test_hf_changes_nothing_and_keeps_multi_label_targets():
    graphs = [graph | {"y": [1, None, 0]} for graph in random_graphs(9, 30)]
    graphs[1]["y"] = np.array([np.nan, 1, 1])
    before = copy.deepcopy(graphs)
    items = [hf.preprocess_item(graph) for graph in graphs]
    items_before = copy.deepcopy(items)
    labels = hf.GraphormerDataCollator(2)(items)["labels"]
    np.testing.assert_equal(labels.numpy(), [[1, np.nan, 0], [np.nan, 1, 1]])
    np.testing.assert_equal([graphs, items], [before, items_before])


def test_bad_items_are_named():
    first, second = (hf.preprocess_item(graph) for graph in random_graphs(9, 5))
    for bad, message in [
        (path_graph(3), "input_nodes is missing; run preprocess_item"),
        (second | {"spatial_pos": first["spatial_pos"]}, r"spatial_pos has shape \(9, 9\) for 5"),
        (hf.preprocess_item(path_graph(3) | {"edge_feat": None}), "edge_feat has 1 columns"),
    ]:
        with pytest.raises(ValueError, match=f"graph 1: {message}"):
            hf.GraphormerDataCollator()([first, bad])
    with pytest.raises(ValueError, match="empty"):
        hf.GraphormerDataCollator()([])
