"""Frozen models against the golden outputs and fp64, and how they behave as modules."""

import copy
import dataclasses
import io
import multiprocessing
import pickle

import pytest
import torch
from torch import nn

import graphormer_fast as gf
from graphormer_fast._native import C
from graphormer_fast.frozen import freezing
from helpers import (
    GOLDEN_MODELS,
    assert_close,
    golden_graphs,
    golden_model,
    random_graph,
    random_graphs,
    tiny_model,
)

pytestmark = pytest.mark.usefixtures("poisoned_buffers")

GRAPHS = random_graphs(1, 9, 60, 4, 23)
TOLERANCES = {"fp32": 1e-5, "int16": 1e-3, "bf16": 2e-2, "int8": 4e-2, "small_int8": 6e-2}
OPTIONS = [
    {"num_attention_heads": 16, "target_mean": (1, 2, 3), "target_std": (4, 5, 6)},
    {"num_attention_heads": 8, "pre_layernorm": True, "bias": False, "spatial_pos_max": 3},
    {"embedding_dim": 24, "num_attention_heads": 8, "ffn_embedding_dim": 7, "dialect": "hf"},
    {"embedding_dim": 15, "num_attention_heads": 3, "activation_fn": "relu", "embed_scale": 2.0},
    {"num_attention_heads": 1, "activation_fn": "gelu_new", "edge_type": "single_hop"},
    {"activation_fn": "silu", "encoder_normalize_before": False, "num_hidden_layers": 1},
    {"activation_fn": "tanh", "num_classes": 40, "multi_hop_max_dist": 2},
    {"activation_fn": "linear", "num_hidden_layers": 0},
]


def frozen_in(format, model, monkeypatch):
    """Whichever format this processor would choose."""
    monkeypatch.setattr(freezing, "format_for", lambda precision: format)
    return gf.freeze(model, {"int16": "bf16", "small_int8": "int8"}.get(format, format))


def in_fp64(model):
    exact = copy.deepcopy(model).double().eval()
    exact.backend = "reference"
    return exact


@pytest.mark.parametrize("options", OPTIONS)
def test_every_format_against_fp64(isa, monkeypatch, options):
    model = tiny_model(dropout=0.5, **options)
    batch = gf.collate(GRAPHS, model.config)
    states = in_fp64(model).encode(batch)
    expected = in_fp64(model).head(states[batch.vnode_tokens])
    for format, tolerance in TOLERANCES.items():
        frozen = frozen_in(format, model, monkeypatch)
        assert_close(frozen(batch), expected, tolerance, format)
        assert_close(frozen.encode(batch), states, tolerance, format)
        assert_close(frozen.readout(batch), frozen.encode(batch)[batch.vnode_tokens], tolerance)
        assert torch.equal(frozen.head(frozen.readout(batch)), frozen(batch))


@pytest.mark.parametrize("name", GOLDEN_MODELS)
def test_against_the_golden_outputs(name):
    config, golden = golden_model(name)
    model = gf.Graphormer(config)
    model.load_state_dict(golden["weight"])
    batch = gf.collate(golden_graphs(), config)
    assert_close(gf.freeze(model)(batch), golden["logits"])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("sizes", [range(1, 30), (3, 150, 5)])
def test_a_result_depends_on_neither_batch_nor_threads(set_threads, precision, sizes):
    model = tiny_model(embedding_dim=128, ffn_embedding_dim=272, num_attention_heads=16)
    frozen, graphs = gf.freeze(model, precision), random_graphs(*sizes)
    set_threads(1)
    alone = torch.cat([frozen(gf.collate([graph], model.config)) for graph in graphs])
    for threads in (1, 3):
        set_threads(threads)
        assert torch.equal(frozen(gf.collate(graphs, model.config)), alone)


@pytest.mark.parametrize("heads", [2, 8])
def test_perturb_pair_bias_and_wide_ids(heads):
    model = tiny_model(num_attention_heads=heads, num_hidden_layers=1)
    frozen, exact = gf.freeze(model), in_fp64(model)
    batch = gf.collate(GRAPHS, model.config)
    perturb = torch.randn(batch.num_nodes, 32, dtype=torch.float64)
    bias = torch.randn(heads, len(batch.relation_ids), dtype=torch.float64).T
    bias[:2] = float("-inf")  # all keys of the first VNode
    assert_close(frozen(batch, perturb, pair_bias=bias), exact(batch, perturb, pair_bias=bias))
    batch = gf.collate([random_graph(140, seed, 8, types=500) for seed in range(4)], model.config)
    assert batch.relation_ids.dtype == torch.int32
    assert_close(frozen(batch), exact(batch))


@pytest.mark.parametrize("format", TOLERANCES)
def test_a_nan_stays_in_its_graph(monkeypatch, format):
    model = tiny_model(num_attention_heads=8)
    batch, frozen = gf.collate(GRAPHS, model.config), frozen_in(format, model, monkeypatch)
    perturb = torch.zeros(batch.num_nodes, 32)
    perturb[3, 5] = float("nan")
    assert frozen(batch, perturb).isnan().all(1).tolist() == [False, True, False, False, False]


@pytest.mark.parametrize("format", ["int16", "int8", "small_int8"])
def test_outliers_and_dead_features_do_not_drown_the_others(monkeypatch, format):
    """Features that grow 300-fold while their weights shrink leave the function as it is."""
    model = tiny_model(pre_layernorm=True).requires_grad_(False)
    batch = gf.collate(GRAPHS, model.config)
    for layer in model.encoder.graph_encoder.layers:
        layer.fc2.weight[:, 5], layer.fc2.weight[:, 6], layer.fc2.weight[7] = 0, 1e-30, 0
    exact = in_fp64(model).encode(batch)
    usual = (frozen_in(format, model, monkeypatch).encode(batch) - exact).norm() / exact.norm()
    for layer in model.encoder.graph_encoder.layers:
        own = layer.self_attn
        for source, readers in (
            (layer.self_attn_layer_norm, (own.q_proj, own.k_proj, own.v_proj)),
            (own.v_proj, (own.out_proj,)),
            (layer.final_layer_norm, (layer.fc1,)),
        ):
            source.weight[3:5] *= 300
            source.bias[3:5] *= 300
            for reader in readers:
                reader.weight[:, 3:5] /= 300
        layer.fc1.bias[5:7] = 1e4
    found = frozen_in(format, model, monkeypatch).encode(batch)
    assert_close(found, exact, min(1.5 * usual, TOLERANCES[format]))


def test_a_batch_with_a_capacity():
    model = tiny_model(num_attention_heads=8)
    capacity = gf.Capacity.fit(GRAPHS, model.config, 4)
    batch, frozen = gf.collate(GRAPHS[:3], model.config, capacity=capacity), gf.freeze(model)
    assert_close(frozen(batch), in_fp64(model)(batch))
    assert_close(frozen.encode(batch), in_fp64(model).encode(batch))


def test_int8_layers_take_under_30_percent():
    def size(value):
        if isinstance(value, torch.Tensor):
            return value.untyped_storage().nbytes()
        return sum(map(size, value)) if isinstance(value, tuple | list) else 0

    model = gf.Graphormer(gf.GraphormerConfig.preset("base", num_hidden_layers=1))
    layers = list(model.encoder.graph_encoder.layers.parameters())
    assert size(gf.freeze(model, "int8").weights.layers) < 0.26 * size(layers)


@pytest.mark.parametrize("format", TOLERANCES)
def test_a_pickle_runs_on_every_instruction_set(isa, monkeypatch, format):
    model = tiny_model(num_attention_heads=16)
    batch, frozen = gf.collate(GRAPHS, model.config), frozen_in(format, model, monkeypatch)
    expected, file = frozen(batch), io.BytesIO()
    torch.save(frozen, file)
    assert torch.equal(copy.deepcopy(frozen)(batch), expected)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(batch), expected)
    saved = pickle.dumps(frozen)
    for other in C.supported_isas():
        C.select_isa(other)
        assert_close(pickle.loads(saved)(batch), expected, TOLERANCES[format])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_in_a_forked_worker(set_threads):
    set_threads(2)
    model = tiny_model()
    batch, frozen = gf.collate(GRAPHS * 4, model.config), gf.freeze(model, "int8")
    expected = frozen(batch).tolist()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    worker = context.Process(target=lambda: results.put(frozen(batch).tolist()), daemon=True)
    worker.start()
    assert results.get(timeout=60) == expected
    worker.join()


def test_it_is_a_copy_and_leaves_the_model_alone():
    model = tiny_model(dropout=0.5)
    batch, before = gf.collate(GRAPHS, model.config), torch.get_rng_state()
    frozen = gf.freeze(model)
    assert model.training and not frozen.training and frozen.config == model.config
    assert torch.equal(torch.get_rng_state(), before)
    expected = frozen(batch)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert torch.equal(frozen.eval().to("cpu").float()(batch), expected)


def test_changed_attributes_take_effect():
    model = tiny_model(num_hidden_layers=3)
    encoder = model.encoder.graph_encoder
    del encoder.layers[1]
    encoder.layers[0].self_attn.scaling = 1.0
    encoder.layers[0].final_layer_norm.eps = 0.5
    encoder.layers[1].pre_layernorm, encoder.layers[1].activation_fn = True, torch.tanh
    encoder.emb_layer_norm, model.classifier.classifier = None, nn.Linear(32, 3)
    batch = gf.collate(GRAPHS, model.config)
    assert_close(gf.freeze(model.double())(batch), in_fp64(model)(batch))


def test_a_hook_on_any_module_is_refused_by_name():
    model = tiny_model(num_hidden_layers=1)
    for name, module in model.named_modules():
        if not isinstance(module, nn.ModuleList):
            with module.register_forward_hook(lambda *arguments: None):
                with pytest.raises(ValueError, match=f"cannot freeze: {name or 'the model'} has a"):
                    gf.freeze(model)


def test_code_of_the_users_own_is_refused(monkeypatch):
    class Renamed(gf.Graphormer):
        pass

    class Doubled(gf.Graphormer):
        def head(self, states):
            return 2 * super().head(states)

    model = tiny_model()
    gf.freeze(Renamed(model.config))
    with pytest.raises(ValueError, match="the model has a head of its own"):
        gf.freeze(Doubled(model.config))
    layer = model.encoder.graph_encoder.layers[1]
    layer.fc1 = nn.Sequential(layer.fc1)
    with pytest.raises(ValueError, match=r"layers\.1\.fc1 is a Sequential"):
        gf.freeze(model)
    monkeypatch.setattr(gf.GraphAttnBias, "forward", lambda self, batch: None)
    with pytest.raises(ValueError, match=r"graph_attn_bias has a forward of its own"):
        gf.freeze(tiny_model())


def test_gradients_and_bad_input_are_refused():
    model = tiny_model()
    batch, frozen = gf.collate(GRAPHS, model.config), gf.freeze(model)
    perturb = torch.zeros(batch.num_nodes, 32, requires_grad=True)
    other = gf.collate(GRAPHS, dataclasses.replace(model.config, dialect="hf"))
    for call, message in {
        lambda: frozen(batch, perturb): "perturb requires a gradient",
        lambda: frozen(batch).sum().backward(): "does not require grad",
        frozen.train: "has no gradients",
        frozen.requires_grad_: "has no gradients",
        frozen.half: "cannot become torch.float16",
        frozen.state_dict: "has no state dict",
        lambda: frozen(GRAPHS): "expected the GraphBatch",
        lambda: frozen(other): "collated with dialect",
        lambda: frozen(batch, perturb.detach()[1:]): "perturb must have size",
        lambda: frozen(batch, pair_bias=perturb.detach()): "pair_bias must have size",
        lambda: frozen(batch.with_relations(batch.relation_ids)): "with_relations",
        lambda: torch.func.vmap(frozen.head)(torch.zeros(2, 2, 32)): "cannot be traced",
        lambda: gf.freeze(model, "fp16"): "unknown precision 'fp16'",
        lambda: gf.freeze(frozen): "frozen already",
        lambda: gf.freeze(nn.Linear(2, 2)): "Linear",
    }.items():
        with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
            call()
    with torch.no_grad():
        assert torch.equal(frozen(batch, perturb), frozen(batch))


def test_the_compiler_leaves_it_alone():
    model = tiny_model()
    frozen = gf.freeze(model)
    compiled = torch.compile(lambda batch: frozen(batch) + 1, backend="eager")
    for graphs in (GRAPHS[:2], GRAPHS[1::-1]):
        batch = gf.collate(graphs, model.config)
        assert torch.equal(compiled(batch), frozen(batch) + 1)


def test_explain_says_how_each_precision_runs(isa):
    model = tiny_model()
    texts = [gf.explain(gf.freeze(model, precision)) for precision in ("fp32", "bf16", "int8")]
    assert f"frozen to fp32, fp32 matmuls on {isa}" in texts[0]
    assert ("16-bit integer" in texts[1]) != C.linear_is_faster(16, 16, "bf16")
    assert ("on AVX-512 VNNI" in texts[2]) == C.has_dot_instruction("int8")
    assert ("saves memory and no time" in texts[2]) != isa.startswith("avx")
