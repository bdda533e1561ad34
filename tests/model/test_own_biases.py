"""Kept fields, the list of pairs, the user's relations, and a bias per pair."""

import pickle

import numpy as np
import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.reference import dense_batch
from helpers import (
    assert_close,
    assert_gradients_close,
    dense_twin,
    random_graphs,
    tiny_config,
    tiny_model,
)

GRAPHS = random_graphs(7, 1, 12)
BATCH = gf.collate(GRAPHS, tiny_config())


def test_pair_tokens():
    expected = [torch.cartesian_prod(x, x) for x in torch.arange(23).split([8, 2, 13])]
    assert torch.equal(BATCH.pair_tokens, torch.cat(expected).T)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_pair_bias_against_fp64(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    model = tiny_model()
    twin, model.backend = dense_twin(model), backend
    padded = torch.randn(3, 13, 13, 4, dtype=torch.float64, requires_grad=True)
    own_bias = twin.bias
    twin.bias = lambda batch: own_bias(batch) + padded.permute(0, 3, 1, 2)
    real = torch.arange(13) < BATCH.sizes[:, None]
    real = real[:, :, None] & real[:, None]
    bias = padded.detach()[real].float().requires_grad_()
    logits = model.to(device)(BATCH.to(device), pair_bias=bias.to(device)).cpu()
    expected = twin(dense_batch(GRAPHS, model.config))
    assert_close(logits, expected)
    for out in (logits, expected):
        out.square().sum().backward()
    assert_close(bias.grad, padded.grad[real])
    assert_gradients_close(dict(model.cpu().named_parameters()), twin.weights)


def test_own_relations_equal_their_rows_as_a_pair_bias():
    qkv, table = torch.randn(3, 23, 4, 5), torch.randn(6, 4)
    ids = torch.randint(4, BATCH.relation_ids.shape)
    own = pickle.loads(pickle.dumps(BATCH.with_relations(ids)))
    expected = gf.attention(*qkv, torch.zeros(BATCH.num_relations, 4), BATCH, pair_bias=table[ids])
    assert_close(gf.attention(*qkv, table, own), expected)
    with pytest.raises(ValueError, match="table must be"):
        gf.attention(*qkv, table[:3], own)
    with pytest.raises(ValueError, match="pair_bias="):
        tiny_model()(own)
    ids[70] = -1
    with pytest.raises(ValueError, match=r"graph 2: ids\[70\] = -1"):
        BATCH.with_relations(ids)


@pytest.mark.parametrize("bias", [torch.zeros(237, 1), torch.zeros(4, 237), torch.zeros(3, 4)])
def test_a_pair_bias_of_another_shape(bias):
    with pytest.raises(ValueError, match=r"pair_bias must be \[pairs, heads\] = \[237, 4\]"):
        tiny_model()(BATCH, pair_bias=bias)


def test_kept_fields_stay_as_given():
    data = pytest.importorskip("torch_geometric.data")
    networkx = pytest.importorskip("networkx")
    pos, labels = np.random.default_rng(0).normal(size=(6, 3)), [1, 0, 2**40, 1, 1, 0]
    mapping = {"num_nodes": 2, "edge_index": [[], []], "pos": pos[:2], "label": labels[:2]}
    pyg = data.Data(pos=torch.tensor(pos[2:4]), label=torch.tensor(labels[2:4]))
    graph = networkx.Graph()
    graph.add_nodes_from((i, {"pos": pos[i], "label": labels[i]}) for i in (4, 5))
    batch = gf.collate([mapping, pyg, graph], tiny_config(), keep=["pos", "label"])
    batch = pickle.loads(pickle.dumps(batch)).to("cpu")
    np.testing.assert_array_equal(batch.node_data["pos"], pos)
    assert batch.node_data["label"].tolist() == labels


@pytest.mark.parametrize(
    "pos, message", [(None, "is missing"), (np.ones((2, 3)), "has shape"), ([[1.0]], "has shape")]
)
def test_a_kept_field_that_does_not_fit(pos, message):
    graphs = [GRAPHS[0] | {"pos": np.ones((7, 3))}, GRAPHS[1] | {"pos": pos}]
    with pytest.raises(ValueError, match=f"graph 1: pos {message}"):
        gf.collate(graphs, tiny_config(), keep=["pos"])
