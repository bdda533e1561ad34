"""Graphs that would give a wrong result without a word, unless `collate` refused them."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.reference import dense_batch
from helpers import adjacency_of, assert_same_batch, make_graph, path_graph, tiny_config, tiny_model

CANONICAL = tiny_config(feature_set="ogb", canonical=True)


@pytest.fixture
def chem():
    return pytest.importorskip("rdkit.Chem")


@pytest.mark.parametrize("collate", [gf.collate, dense_batch])
def test_a_config_takes_only_its_own_featurization(chem, collate):
    mol = chem.MolFromSmiles("OC([2H])C")
    kekulized = [chem.MolFromSmiles("c1ccccc1N") for _ in range(2)]
    for one, clears_flags in zip(kekulized, (False, True), strict=True):
        chem.Kekulize(one, clears_flags)
    plain = map(chem.MolFromSmiles, ("[H][H]", "c1ccccc1N", "O=C1C=CC(=O)C=C1"))
    graphs = {
        "ogb-kekulized": list(map(gf.from_mol, kekulized)),
        "ogb": [gf.from_smiles("OCC"), gf.from_mol(mol), *map(gf.from_mol, plain)],
        "ogb-canonical": [gf.from_smiles("OCC", True), gf.from_mol(chem.AddHs(mol), True)],
        "ogb-hydrogens": [gf.from_mol(chem.AddHs(mol))],
    }
    for fields in ({"feature_set": "ogb"}, {"canonical": True}, {"feature_set": "ogb-hydrogens"}):
        config = tiny_config(**fields)
        right = graphs[config.featurization]
        collate(right, config)
        for name in graphs.keys() - {config.featurization}:
            for graph in graphs[name]:
                with pytest.raises(ValueError, match=f"graph 1: it was made as '{name}'"):
                    collate([right[0], graph], config)
    for one in kekulized:
        np.testing.assert_equal(gf.from_mol(one, True), gf.from_smiles("c1ccccc1N", True))
    collate([graph for some in graphs.values() for graph in some], tiny_config())


def test_the_record_survives_conversions(chem):
    pyg = pytest.importorskip("torch_geometric")
    graph = gf.from_smiles("OCC", canonical=True)
    data = pyg.data.Data(**{k: torch.tensor(v) if np.ndim(v) else v for k, v in graph.items()})
    expected = gf.collate([graph] * 2, CANONICAL)
    for copy in ({**graph}, pickle.loads(pickle.dumps(graph | {"name": "ethanol"})), data):
        assert_same_batch(gf.collate([copy] * 2, CANONICAL), expected)
    assert_same_batch(gf.collate(pyg.data.Batch.from_data_list([data] * 2), CANONICAL), expected)
    with pytest.raises(ValueError, match="does not say how it was made"):
        gf.collate([pyg.utils.from_smiles("OCC")], CANONICAL)


def test_a_user_declares_what_a_graph_does_not_say():
    graph, name = path_graph(3), CANONICAL.featurization
    declared = gf.collate([graph | {"featurization": name}], CANONICAL)
    assert_same_batch(gf.collate([graph], CANONICAL, featurization=name), declared)
    with pytest.raises(ValueError, match="was made as 'mine'"):
        gf.collate([graph | {"featurization": "mine"}], CANONICAL, featurization=name)
    assert gf.Capacity.ladder([graph], CANONICAL, 1, steps=2)[-1].nodes == 3


def test_another_config_does_not_get_a_batch_past_the_model():
    graphs = [path_graph(3) | {"featurization": "mine"}]
    model, any_model = tiny_model(feature_set="mine").eval(), tiny_model()
    for refusing in (model, gf.freeze(model)):
        with pytest.raises(ValueError, match="featurization = None, but the model has 'mine'"):
            refusing(gf.collate(graphs, any_model.config))
    assert any_model(gf.collate(graphs, model.config)).shape == (1, 3)


@pytest.mark.parametrize("collate", [gf.collate, dense_batch])
def test_one_way_edges_need_a_choice(collate):
    generator, config = np.random.default_rng(0), tiny_config(directed_degrees=None)
    assert gf.GraphormerConfig().directed_degrees is None
    for _ in range(200):
        edges = [generator.integers(3, size=(generator.integers(4), 2)) for _ in range(2)]
        graphs = [make_graph(3, some, generator.random() < 0.5, types=1) for some in edges]
        directed = [(adjacency_of(graph) != adjacency_of(graph).T).any() for graph in graphs]
        if any(directed):
            with pytest.raises(ValueError, match=f"graph {directed.index(True)}: the edge .*True"):
                collate(graphs, config)
        else:
            collate(graphs, config)
    halves = [make_graph(2, [edge], both_ways=False) for edge in ((0, 1), (1, 0))]
    with pytest.raises(ValueError, match="graph 0: the edge 0 -> 1"):
        collate(halves, config)


@pytest.mark.parametrize("collate", [gf.collate, dense_batch])
def test_a_distance_over_509_needs_the_switch(collate):
    config = tiny_config(multi_hop_max_dist=1)
    longest_and_an_island = make_graph(511, [(i, i + 1) for i in range(509)])
    collate([longest_and_an_island], config)
    with pytest.raises(ValueError, match=r"graph 1: .* node 0 to node 510 .* clamp_distances"):
        collate([path_graph(2), path_graph(511)], config)
    collate([path_graph(511)], dataclasses.replace(config, clamp_distances=True))
