import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import graphormer_fast as gf
from graphormer_fast.reference import DenseGraphormer, dense_batch
from helpers import (
    GOLDEN_MODELS,
    assert_close,
    assert_gradients_close,
    dense_twin,
    golden_graphs,
    golden_model,
    random_graph,
    random_graphs,
    tiny_config,
    tiny_model,
    transformers_peer,
)

GRAPHS = random_graphs(12, 1, 30, 7)


def real_tokens(padded, batch):
    return padded[torch.arange(padded.shape[1]) < batch.sizes[:, None]]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", GOLDEN_MODELS)
def test_golden(name, backend):
    config, golden = golden_model(name)
    model = gf.Graphormer(config, backend=backend).eval()
    model.load_state_dict(golden["weight"])
    batch = gf.collate(golden_graphs(), config)
    logits = model(batch)
    assert_close(logits, golden["logits"])
    assert_close(model.encode(batch), real_tokens(golden["hidden"], batch))
    logits.backward(golden["logits_grad"])
    assert_gradients_close(dict(model.named_parameters()), golden["grad"])
    with torch.inference_mode():
        assert_close(model(batch), golden["logits"])


@pytest.mark.parametrize("name", GOLDEN_MODELS)
def test_the_dense_reference_equals_golden(name):
    config, golden = golden_model(name)
    model = DenseGraphormer(config, golden["weight"]).eval()
    logits = model(dense_batch(golden_graphs(), config))
    assert_close(logits, golden["logits"])
    logits.backward(golden["logits_grad"])
    assert_gradients_close(model.weights, golden["grad"])


@pytest.mark.parametrize("options", [{}, {"pre_layernorm": True, "edge_type": "single"}])
def test_live_transformers_on_real_molecules(molecules, options):
    peer, graphs = transformers_peer(), [molecules[5], *molecules[:3], *molecules[6:20]]
    model = tiny_model(dialect="hf", spatial_pos_max=20, **options)
    theirs = peer.model(model.config, model.state_dict())
    batch, dense = gf.collate(graphs, model.config), peer.collate(graphs)
    del dense["labels"]
    logits, expected = model(batch), theirs(**dense)
    assert_close(logits, expected.logits)
    assert_close(
        model.encode(batch), real_tokens(expected.hidden_states[-1].transpose(0, 1), batch)
    )
    for out in (logits, expected.logits):
        out.square().mean().backward()
    assert_gradients_close(dict(model.named_parameters()), dict(theirs.named_parameters()))


@pytest.mark.parametrize(
    "options",
    [
        {"dialect": "fairseq-legacy"},
        {"dialect": "hf", "spatial_pos_max": 3},
        {"directed_degrees": True, "clamp_degrees": True, "num_in_degree": 4},
        {"activation_fn": "relu", "bias": False, "embed_scale": 1.5},
        {"activation_fn": "gelu_new", "encoder_normalize_before": False},
        {"embedding_dim": 21, "num_attention_heads": 3, "multi_hop_max_dist": 1},
        {"target_mean": [1, 2, 3], "target_std": [4, 5, 6]},
    ],
)
def test_options_and_perturb_against_fp64(options):
    model = tiny_model(**options)
    twin, batch = dense_twin(model), gf.collate(GRAPHS, model.config)
    padded = torch.randn(4, 30, model.config.embedding_dim, dtype=torch.float64, requires_grad=True)
    is_node = torch.arange(30) < batch.sizes[:, None] - 1
    perturb = padded.detach()[is_node].float().requires_grad_()
    logits, expected = model(batch, perturb), twin(dense_batch(GRAPHS, model.config), padded)
    assert_close(logits, expected)
    direction = torch.randn(logits.shape)
    logits.backward(direction)
    expected.backward(direction.double())
    assert_close(perturb.grad, padded.grad[is_node])
    assert_gradients_close(dict(model.named_parameters()), twin.weights)


@pytest.mark.parametrize("graph", [random_graph(300, 1, 8, types=500), random_graph(400, 2)])
def test_large_graphs_and_wide_ids(graph):
    model = tiny_model(num_hidden_layers=1)
    expected = dense_twin(model)(dense_batch([graph], model.config))
    assert_close(model(gf.collate([graph], model.config)), expected)


def test_a_result_does_not_depend_on_the_batch():
    model = tiny_model()
    model.encoder.graph_encoder.graph_attn_bias.edge_encoder.weight.data[0] = 1.0
    together = model(gf.collate(GRAPHS, model.config))
    for graph, logits in zip(GRAPHS, together, strict=True):
        assert_close(model(gf.collate([graph], model.config))[0], logits, 2e-6)


def test_the_modules_work_alone():
    model = tiny_model(num_hidden_layers=1, encoder_normalize_before=False)
    config, encoder = model.config, model.encoder.graph_encoder
    features, bias = gf.GraphNodeFeature(config), gf.GraphAttnBias(config)
    layer = gf.GraphormerGraphEncoderLayer(config)
    layer.self_attn = gf.MultiheadAttention(config)
    features.load_state_dict(encoder.graph_node_feature.state_dict())
    bias.load_state_dict(encoder.graph_attn_bias.state_dict())
    layer.load_state_dict(encoder.layers[0].state_dict())
    batch = gf.collate(GRAPHS, config)
    assert torch.equal(layer(features(batch), bias(batch), batch), model.encode(batch))


@pytest.mark.parametrize(
    "field", ["dropout", "attention_dropout", "activation_dropout", "layerdrop"]
)
def test_each_dropout_acts_in_training_only(field):
    model = tiny_model(**{field: 0.9})
    batch = gf.collate(GRAPHS, model.config)
    trained = model(batch)
    evaluated = model.eval()(batch)
    assert not torch.allclose(trained, evaluated, atol=1e-3)
    assert_close(evaluated, dense_twin(model)(dense_batch(GRAPHS, model.config)))


@pytest.mark.parametrize("graphormer_init", [False, True])
def test_initialisation(graphormer_init):
    config = tiny_config(embedding_dim=256, apply_graphormer_init=graphormer_init)
    encoder = gf.Graphormer(config).encoder.graph_encoder
    atoms, attention = encoder.graph_node_feature.atom_encoder.weight, encoder.layers[0].self_attn
    assert atoms.std().item() == pytest.approx(0.02, rel=0.02)
    assert atoms[0].any() != graphormer_init
    expected = 0.02 if graphormer_init else (0.5 / 256) ** 0.5
    assert attention.q_proj.weight.std().item() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    "preset, exact, millions", [("small", 12_551_745, 12.5), ("base", 47_086_913, 47.1)]
)
def test_the_papers_parameter_counts(preset, exact, millions):
    with torch.device("meta"):
        model = gf.Graphormer(gf.GraphormerConfig.preset(preset))
    counted = [x.numel() for name, x in model.named_parameters() if "lm_head_transform" not in name]
    assert sum(counted) == exact == pytest.approx(millions * 1e6, rel=0.005)


def gradients(model, loss):
    return dict(
        zip(
            dict(model.named_parameters()),
            torch.autograd.grad(loss, model.parameters()),
            strict=True,
        )
    )


def test_a_training_step_is_bit_identical(set_threads):
    set_threads(3)
    model = tiny_model(dropout=0.1, attention_dropout=0.1, activation_dropout=0.1)
    graphs = random_graphs(200, *range(1, 40))
    runs = []
    for _ in range(3):
        torch.manual_seed(5)
        runs.append(gradients(model, model(gf.collate(graphs, model.config)).square().sum()))
    assert all(torch.equal(run[name], runs[0][name]) for run in runs[1:] for name in run)


def test_activation_checkpointing_replays_the_dropout():
    model = tiny_model(dropout=0.2, attention_dropout=0.2, activation_dropout=0.2)
    batch = gf.collate(GRAPHS, model.config)
    runs = []
    for forward in (model, lambda batch: checkpoint(model, batch, use_reentrant=False)):
        torch.manual_seed(5)
        runs.append(gradients(model, forward(batch).square().sum()))
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision(dtype, autocast):
    model = tiny_model()
    batch = gf.collate(GRAPHS, model.config)
    half = model if autocast else copy.deepcopy(model).to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        logits = half(batch)
    assert_close(logits, model(batch), 8 * torch.finfo(dtype).eps)
    assert all(x.isfinite().all() for x in gradients(half, logits.float().sum()).values())


def test_compiles_as_one_graph_for_changing_batches():
    model = tiny_model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for index, sizes in enumerate([(12, 4, 30, 7, 9, 9), (5, 9, 14, 3, 8, 21, 40), (6, 11)]):
        batch = gf.collate(random_graphs(*sizes), model.config)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            logits = compiled(batch)
        assert_close(logits, model(batch))
        assert_gradients_close(gradients(model, logits.sum()), gradients(model, model(batch).sum()))


def test_attention_maps_are_the_weights_that_the_layers_use():
    model = tiny_model(encoder_normalize_before=False).eval()
    batch = gf.collate(GRAPHS, model.config)
    encoder = model.encoder.graph_encoder
    attention, x = encoder.layers[0].self_attn, encoder.graph_node_feature(batch)
    maps = model.attention_maps(batch)
    assert [list(one.shape) for one in maps] == [[2, 4, n, n] for n in batch.sizes.tolist()]
    values = attention.v_proj(x).unflatten(1, (4, -1)).split(batch.sizes.tolist())
    mixed = [torch.einsum("hij,jhd->ihd", one[0], v) for one, v in zip(maps, values, strict=True)]
    expected = attention(x, encoder.graph_attn_bias(batch), batch)
    assert_close(attention.out_proj(torch.cat(mixed).flatten(1)), expected)
