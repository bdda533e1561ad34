"""The collators' `sizes=True` and `capacity=`."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.compat import fairseq, hf
from graphormer_fast.compat.sizes import PAIR_FIELDS
from helpers import random_graphs, tiny_config

GRAPHS = [
    graph | {"y": [float(at)], "pos": np.full((graph["num_nodes"], 3), at + 0.5)}
    for at, graph in enumerate(random_graphs(1, 9, 1, 14, 6, 3, 11, 20))
]
CAPACITY = gf.Capacity.fit(GRAPHS, tiny_config(), 3)


def transformers(graphs, hops=5, **options):
    return hf.GraphormerDataCollator(4, True, multi_hop_max_dist=hops, **options)(graphs)


def reference(graphs, hops=5, **options):
    return fairseq.collator(graphs, 512, hops, 4, on_the_fly_processing=True, **options)


both = pytest.mark.parametrize("collate", [transformers, reference])


@both
def test_pairs_share_an_id_exactly_if_they_are_equal(collate):
    batch, ids = collate(GRAPHS[:4], sizes=True), {}
    fields = [batch[name].tolist() for name in PAIR_FIELDS[1:] if name in batch]
    for (g, q, k), found in np.ndenumerate(batch["relation_ids"].numpy()):
        pair = [x[g][q - 1][k - 1] for x in fields] if q and k else (q > 0, k > 0)
        assert ids.setdefault(repr((pair, batch["attn_bias"][g, q, k].item())), found) == found
    assert sorted(ids.values()) == list(range(batch["sizes"].relations))


@pytest.mark.parametrize(
    "collate", [transformers, reference, functools.partial(reference, float_features="offset")]
)
@pytest.mark.parametrize("chosen", [(0, 2), (1, 3), (4, 7), (5, 0), (7, 3, 6)])
def test_a_capacity_pads_as_the_largest_graph_would(collate, chosen):
    graphs = [GRAPHS[at] for at in chosen]
    found = collate(graphs, keep=["pos"], capacity=CAPACITY)
    expected = collate([*graphs, GRAPHS[-1]], keep=["pos"])
    for name, x in expected.items():
        torch.testing.assert_close(found[name], x[:-1], rtol=0, atol=0)
    assert found["sizes"].relations == collate(GRAPHS[:1], capacity=CAPACITY)["sizes"].relations
    assert found["relation_ids"].max() < found["sizes"].relations


@both
@pytest.mark.parametrize("graph", GRAPHS)
def test_a_capacity_holds_the_very_graphs_that_it_was_fitted_to(collate, graph):
    graphs = [graph, GRAPHS[0]]
    capacity = gf.Capacity.fit(graphs, tiny_config(), 2)
    assert collate(graphs, capacity=capacity)["in_degree"].shape == (2, graph["num_nodes"])


@both
@pytest.mark.parametrize(
    "field, value, message",
    [
        ("largest", 13, "graph 1: it has 14 nodes, but the capacity's largest graph has 13"),
        ("graphs", 2, "needs graphs = 3"),
        ("relations", 2, r"needs relations = \d+, but the capacity has 2"),
        ("edge_columns", 3, "edge_feat has 2 columns"),
    ],
)
def test_a_batch_that_does_not_fit(collate, field, value, message):
    small = dataclasses.replace(CAPACITY, **{field: value})
    with pytest.raises(ValueError, match=message):
        collate(GRAPHS[2:5], capacity=small)
    ladder = [small, dataclasses.replace(CAPACITY, largest=15), CAPACITY]
    assert collate(GRAPHS[2:5], capacity=ladder)["in_degree"].shape == (3, 15)


def test_bad_options():
    with pytest.raises(ValueError, match="pass the model's multi_hop_max_dist"):
        transformers(GRAPHS, None, capacity=CAPACITY)
    with pytest.raises(TypeError, match="must be a Capacity"):
        reference(GRAPHS, capacity=64)
    with pytest.raises(ValueError, match="has its own 'sizes'"):
        reference([GRAPHS[0] | {"sizes": [1]}], keep=["sizes"], sizes=True)
