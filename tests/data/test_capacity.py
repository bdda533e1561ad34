"""Batches that are filled up to a capacity."""

import copy
import dataclasses
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import graphormer_fast as gf
from helpers import (
    assert_close,
    assert_gradients_close,
    assert_same_batch,
    make_graph,
    path_graph,
    random_graph,
    random_graphs,
    run_snippets,
    tiny_config,
    tiny_model,
)

CONFIG = tiny_config()
GRAPHS = [*random_graphs(5, 40, 9, 2, 17, 33), make_graph(1, [])]
CAPACITY = gf.Capacity.fit(GRAPHS, CONFIG, 3)


def shapes(batch):
    leaves, structure = pytree.tree_flatten(batch)
    return [(x.shape, x.dtype) for x in leaves], structure


@pytest.mark.parametrize("seed", range(3))
def test_any_batch_fits_and_has_the_same_shapes(seed):
    generator = np.random.default_rng(seed)
    graphs = [random_graph(int(n), seed + i) for i, n in enumerate(generator.integers(1, 70, 6))]
    graphs.append(make_graph(2, []) | {"edge_feat": np.zeros((0, 0), np.int64)})
    capacity = gf.Capacity.fit(iter(graphs), CONFIG, 3)
    subsets = [*itertools.combinations(graphs, 3), *itertools.combinations(graphs, 1)]
    found = [shapes(gf.collate(some, CONFIG, capacity=capacity)) for some in subsets]
    assert all(one == found[0] for one in found)
    assert capacity.nodes == sum(sorted(graph["num_nodes"] for graph in graphs)[-3:])


@pytest.mark.usefixtures("poisoned_buffers")
@pytest.mark.parametrize("backend", ["cpu", "padded", "reference"])
@pytest.mark.parametrize("biased", [False, True])
def test_spares_change_no_result_and_no_gradient(backend, biased):
    model, results = tiny_model(), []
    # The output bias's gradient is the mean of sigmoid(logit) - label. With half the labels 1, its
    # terms cancel, and its relative error says nothing. With one in six, they cannot.
    graphs = [graph | {"y": [label, 0, 0]} for label, graph in enumerate(GRAPHS[:2])]
    weights = torch.randn(100, 4, requires_grad=True)
    exact = copy.deepcopy(model).double()
    model.backend, exact.backend = backend, "reference"
    for one, capacity, factors in ((model, CAPACITY, weights), (exact, None, weights.double())):
        batch = gf.collate(graphs, CONFIG, capacity=capacity)
        queries, keys = batch.pair_tokens
        bias = factors[queries] * factors[keys] if biased else None
        out = one(batch, pair_bias=bias, labels=batch.y)
        wanted = dict(one.named_parameters()) | ({"bias": factors} if biased else {})
        gradients = torch.autograd.grad(out["loss"], list(wanted.values()))
        assert out["logits"].isfinite().all()
        results.append(dict(zip(wanted, gradients, strict=True)) | {"logits": out["logits"][:2]})
    assert_gradients_close(*results)


def test_what_the_spares_hold():
    graphs = [graph | {"y": 0.5, "pos": np.ones((graph["num_nodes"], 3))} for graph in GRAPHS[:2]]
    plain, batch = (gf.collate(graphs, CONFIG, keep=["pos"], capacity=c) for c in (None, CAPACITY))
    assert plain.graph_mask is None and batch.graph_mask.tolist() == [True, True, False]
    assert plain.node_mask.tolist() == [True] * 45
    assert batch.node_mask.tolist() == [True] * 45 + [False] * (CAPACITY.nodes - 45)
    assert batch.sizes.tolist() == [6, 41, 1] and batch.y[2].isnan()
    assert batch.node_data["pos"].sum(1).tolist() == [3] * 45 + [0] * (CAPACITY.nodes - 45)
    real, spare = batch.pair_tokens.tensor_split([plain.pair_tokens.shape[1]], 1)
    assert torch.equal(real, plain.pair_tokens)
    assert torch.equal(*spare) and spare.unique().tolist() == [*range(47, batch.num_tokens)]
    model = tiny_model()
    maps = model.attention_maps(batch)
    assert len(maps) == 3
    assert_close(maps[1], model.attention_maps(plain)[1])
    assert_same_batch(
        *(dataclasses.replace(x, y=None) for x in (pickle.loads(pickle.dumps(batch)), batch))
    )


def test_nothing_stays_on_the_cpu():
    batch = gf.collate(GRAPHS[:2], CONFIG, capacity=CAPACITY).to("meta")
    assert all(x.is_meta for x in pytree.tree_leaves(batch))


@pytest.mark.parametrize("backend", ["cpu", "padded"])
def test_one_compiled_graph_serves_a_refilled_batch(backend):
    model, compilations = tiny_model(num_hidden_layers=1).eval(), []
    model.backend = backend
    compiled = torch.compile(
        model, backend=lambda graph, _: compilations.append(graph) or graph, fullgraph=True
    )
    with torch.inference_mode():
        static = gf.collate(GRAPHS[:3], CONFIG, capacity=CAPACITY)
        places = [x.data_ptr() for x in pytree.tree_leaves(static)]
        for some in (GRAPHS[3:6], GRAPHS[6:], GRAPHS[:3]):
            assert static.copy_(gf.collate(some, CONFIG, capacity=CAPACITY)) is static
            assert_close(compiled(static)[static.graph_mask], model(gf.collate(some, CONFIG)))
    assert places == [x.data_ptr() for x in pytree.tree_leaves(static)]
    assert len(compilations) == 1


@pytest.mark.parametrize(
    "change, message",
    [
        ({"graphs": 2}, "needs graphs = 3, but the capacity has 2"),
        ({"nodes": 53}, "needs nodes = 54"),
        ({"largest": 39}, "graph 1: it has 40 nodes"),
        ({"pairs": 1800}, "needs pairs = 1853"),
        ({"relations": 5}, "needs relations"),
        ({"edge_types": 3}, "needs edge_types"),
        ({"edge_columns": 3}, "edge_feat has 2 columns"),
        ({"nodes": 0}, "nodes must be a positive integer"),
    ],
)
def test_a_batch_that_does_not_fit(change, message):
    with pytest.raises(ValueError, match=message):
        gf.collate(GRAPHS[:3], CONFIG, capacity=dataclasses.replace(CAPACITY, **change))


def test_a_refused_copy_changes_nothing():
    static, before = (gf.collate(GRAPHS[:3], CONFIG, capacity=CAPACITY) for _ in range(2))
    for source, message in [
        (gf.collate(GRAPHS[3:6], CONFIG), "cannot refill"),
        (gf.collate([GRAPHS[3] | {"y": 1.0}], CONFIG, capacity=CAPACITY), "y is missing here"),
        (gf.collate(GRAPHS[3:6], tiny_config(dialect="hf"), capacity=CAPACITY), "configs"),
    ]:
        with pytest.raises(ValueError, match=message):
            static.copy_(source)
    assert_same_batch(static, before)


def test_the_manual():
    names = {"gf": gf, "graphs": GRAPHS, "model": tiny_model()}
    assert len(run_snippets("docs/capacity.md", "Batches of one shape", **names)["logits"]) == 3
    assert run_snippets("docs/capacity.md", "A few capacities", **names)["batch"].num_graphs == 4


def test_a_frozen_model():
    model = tiny_model().eval()
    batch = gf.collate(GRAPHS[:2], CONFIG, capacity=CAPACITY)
    assert_close(gf.freeze(model)(batch), model(batch))


def test_fit_names_a_bad_graph():
    with pytest.raises(ValueError, match="counting from graph 6, graph 1"):
        gf.Capacity.fit([*GRAPHS, make_graph(2, [(0, 5)])], CONFIG, 3)
    with pytest.raises(ValueError, match="at least one graph"):
        gf.Capacity.fit([], CONFIG, 3)


def test_a_ladder_wastes_less_on_skewed_sizes():
    generator = np.random.default_rng(1)
    graphs = [path_graph(int(n)) for n in 2 + generator.lognormal(1.5, 0.8, 300)]
    ladder = gf.Capacity.ladder(graphs, CONFIG, 16)
    assert len(ladder) == 4 and ladder[-1] == gf.Capacity.fit(graphs, CONFIG, 16)
    batches = [gf.collate(graphs[i : i + 16], CONFIG, capacity=ladder) for i in range(0, 300, 16)]
    assert sum(batch.num_nodes for batch in batches) < len(batches) * ladder[-1].nodes / 2
    largest = sorted(graphs, key=lambda graph: graph["num_nodes"])[-16:]
    assert gf.collate(largest, CONFIG, capacity=ladder).capacity == ladder[-1]
