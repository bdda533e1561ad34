import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import graphormer_fast as gf
from graphormer_fast.reference import DenseGraphormer, dense_batch

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests" / "golden"
GOLDEN_MODELS = ["post_ln", "pre_ln", "single_hop", "masked", "nonzero_pad_row"]


def golden_graphs():
    """Each graph's input and the reference's outputs for it."""
    with np.load(GOLDEN / "graphs.npz") as file:
        graphs = [{} for _ in file["names"]]
        for key in file.files:
            if "/" in key:
                index, field = key.split("/")
                graphs[int(index)][field] = file[key].astype(np.int64)
    return [graph | {"num_nodes": len(graph["node_feat"])} for graph in graphs]


def golden_model(name):
    """The config, the lone arrays, and those under weight/, grad/ and batch/."""
    # Not at the top: the GPU tests run without safetensors.
    from graphormer_fast.checkpoints.load import rename_keys

    found = {"weight": {}, "grad": {}, "batch": {}}
    with np.load(GOLDEN / f"{name}.npz") as file:
        config = gf.GraphormerConfig(**json.loads(str(file["config"])), directed_degrees=False)
        for key in set(file.files) - {"config"}:
            value = torch.from_numpy(file[key])
            group, _, rest = key.partition("/")
            value = value if value.is_floating_point() else value.long()
            (found[group] if rest else found)[rest or key] = value
    found["fairseq_weight"] = found["weight"]
    return config, found | {group: rename_keys(found[group]) for group in ("weight", "grad")}


def make_graph(nodes, edges, both_ways=True, seed=0, types=3):
    generator = np.random.default_rng(seed)
    edge_index = np.array(edges, np.int64).reshape(-1, 2).T
    edge_feat = generator.integers(types, size=(edge_index.shape[1], 2))
    if both_ways:
        edge_index = np.concatenate([edge_index, edge_index[::-1]], 1)
        edge_feat = np.concatenate([edge_feat, edge_feat])
    return {
        "num_nodes": nodes,
        "edge_index": edge_index,
        "node_feat": generator.integers(5, size=(nodes, 3)),
        "edge_feat": edge_feat,
    }


def random_graph(nodes, seed, degree=3.0, types=3):
    """Odd seeds give directed graphs with self-loops. Most have ties, and several components."""
    generator = np.random.default_rng(seed)
    adjacency = generator.random((nodes, nodes)) < degree / nodes
    directed = seed % 2 == 1
    edges = np.argwhere(adjacency if directed else np.triu(adjacency, 1))
    return make_graph(nodes, edges, not directed, seed, types)


def random_graphs(*sizes):
    return [random_graph(nodes, seed) for seed, nodes in enumerate(sizes)]


def path_graph(nodes):
    return make_graph(nodes, [(i, i + 1) for i in range(nodes - 1)])


def star_graph(nodes, hub=0):
    return make_graph(nodes, [(hub, i) for i in range(nodes) if i != hub])


def adjacency_of(graph):
    adjacency = np.zeros((graph["num_nodes"],) * 2, bool)
    adjacency[tuple(graph["edge_index"])] = True
    return adjacency


def pair_arrays(batch):
    """Per graph: distances [n, n], and the path edges' embedding rows [n, n, hops, columns]."""
    edges = batch.edge_rows[batch.relation_edges]
    sizes = batch.sizes.tolist()
    for ids, n in zip(batch.relation_ids.long().split([n * n for n in sizes]), sizes, strict=True):
        ids = ids.view(n, n)[1:, 1:]
        yield batch.relation_distance[ids].numpy(), edges[ids].numpy()


def assert_collates_like_reference(graphs, config):
    batch = gf.collate(graphs, config)
    for graph, (distance, edges) in zip(graphs, pair_arrays(batch), strict=True):
        dense = dense_batch([graph], config)
        np.testing.assert_array_equal(distance, dense["spatial_pos"][0] - 1)
        multi_hop = config.edge_type == "multi_hop"
        expected = dense["edge_input"][0] if multi_hop else dense["attn_edge_type"][0, :, :, None]
        np.testing.assert_array_equal(edges, expected)
    return batch


def assert_same_batch(first, second):
    (ours, structure), (theirs, other) = map(pytree.tree_flatten, (first, second))
    assert structure == other
    assert all(map(torch.equal, ours, theirs))


def tiny_config(**overrides):
    fields = {"num_hidden_layers": 2, "embedding_dim": 32, "ffn_embedding_dim": 48}
    fields |= {"num_attention_heads": 4, "num_classes": 3, "directed_degrees": False}
    fields |= dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.0)
    return gf.GraphormerConfig.preset("slim", **fields | overrides)


def tiny_model(**overrides):
    """With weights large enough for every term to matter, padding rows aside."""
    model = gf.Graphormer(tiny_config(**overrides))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_table = "graph_attn_bias" in name
            padded = name.endswith("encoder.weight") and "edge_dis" not in name
            parameter[int(padded) :].add_(
                torch.randn_like(parameter[int(padded) :]), alpha=0.8 if is_table else 0.15
            )
    return model


def dense_twin(model):
    return DenseGraphormer(model.config, model.state_dict()).double().train(model.training)


def assert_close(found, expected, tolerance=1e-5, name=""):
    assert found.shape == expected.shape, name
    error, norm = (found.detach().double() - expected.detach()).norm(), expected.detach().norm()
    assert error <= tolerance * norm, f"{name}: relative error {error / norm:.1e}"


def assert_gradients_close(found, expected, tolerance=1e-5):
    """Takes parameters, or gradients, by name. The key bias's is zero in theory."""
    assert found.keys() >= expected.keys()
    for name in found:
        ours, theirs = (
            x.grad if isinstance(x, torch.nn.Parameter) else x
            for x in (found[name], expected.get(name))
        )
        if theirs is None:
            assert ours is None, name
        elif name.endswith("k_proj.bias"):
            assert (ours - theirs).abs().max() <= tolerance, name
        else:
            assert_close(ours, theirs, tolerance, name)


def transformers_peer():
    pytest.importorskip("transformers")
    from graphormer_fast.benchmark.peers import transformers as transformers_peer

    return transformers_peer


def as_fairseq_encoder(transformers_model):
    """The model's encoder behind microsoft/Graphormer's signature; the two differ in no more."""
    encoder = transformers_model.encoder.graph_encoder
    names = "x edge_input attn_bias in_degree out_degree spatial_pos attn_edge_type".split()

    class FairseqEncoder(type(encoder)):
        def forward(
            self,
            batched_data,
            perturb=None,
            last_state_only=False,
            token_embeddings=None,
            attn_mask=None,
        ):
            return super().forward(*(batched_data[name] for name in names))

    encoder.__class__ = FairseqEncoder
    return encoder


def run_python(*arguments, timeout=300, **options):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    options = {"env": environment, "capture_output": True, "text": True} | options
    done = subprocess.run(command, timeout=timeout, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def run_snippets(page, heading="", **names):
    text = (ROOT / page).read_text(encoding="utf-8")
    if heading:
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    return names
