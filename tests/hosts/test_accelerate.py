import copy
import inspect
import io

import pytest
import torch
from torch import nn

import graphormer_fast as gf
from graphormer_fast.compat import hf
from helpers import (
    assert_close,
    assert_gradients_close,
    golden_model,
    random_graphs,
    tiny_model,
    transformers_peer,
)

GRAPHS = [graph | {"y": [i % 3]} for i, graph in enumerate(random_graphs(12, 1, 30, 7))]
COLLATOR = hf.GraphormerDataCollator(6, True, multi_hop_max_dist=7)


def host(**options):
    model = tiny_model(**options)
    return transformers_peer().model(model.config, model.state_dict())


def pair(**options):
    original = host(**options)
    return gf.accelerate(copy.deepcopy(original)), original


def assert_same_gradients(fast, original):
    assert_gradients_close(dict(fast.named_parameters()), dict(original.named_parameters()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pre_layernorm": True},
        {"edge_type": "single"},
        {"activation_fn": "gelu_new", "embed_scale": 2.0, "bias": False},
        {"layerdrop": 0.5, "num_hidden_layers": 4},
    ],
)
def test_logits_hidden_states_and_gradients(options):
    fast, original = pair(**options)
    batch = COLLATOR(GRAPHS)
    before = copy.deepcopy(batch)
    found, expected = ((torch.manual_seed(1), model(**batch))[1] for model in (fast, original))
    assert_close(found.logits, expected.logits)
    for ours, theirs in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert_close(ours, theirs)
        assert ours.stride() == theirs.stride()
    assert_close(found.loss, expected.loss)
    for out in (found, expected):
        out.logits.square().mean().backward()
    assert_same_gradients(fast, original)
    torch.testing.assert_close(batch, before)


@pytest.mark.parametrize("hops", [2, 7])
@pytest.mark.parametrize("learned", [False, True])
def test_perturb_a_finite_bias_and_a_nonzero_padding_row(learned, hops):
    original = host().encoder
    original.graph_encoder.graph_attn_bias.edge_encoder.weight.data[0] = torch.randn(4)
    fast = gf.accelerate(copy.deepcopy(original))
    batch = COLLATOR(GRAPHS)
    batch["input_edges"] = batch["input_edges"][:, :, :, :hops]
    batch["attn_bias"] = torch.randint(3, batch["attn_bias"].shape).float().requires_grad_(learned)
    perturb = torch.randn(4, 30, 32, requires_grad=True)
    direction, results = torch.randn(4, 32), []
    for model in (fast, original):
        out = model(**batch, perturb=perturb).last_hidden_state[:, 0]
        inputs = [perturb, batch["attn_bias"]][: 1 + learned]
        results.append([out, *torch.autograd.grad(out, inputs, direction, retain_graph=True)])
        out.backward(direction)
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)
    assert_same_gradients(fast, original)


def test_the_encoders_own_options():
    fast, original = (model.encoder.graph_encoder for model in pair())
    inputs = {name: x for name, x in COLLATOR(GRAPHS).items() if name != "labels"}
    inputs["input_nodes"][2, 3] = 0  # padding need not come last
    inputs |= {"token_embeddings": torch.randn(4, 31, 32), "attn_mask": torch.randn(31, 31)}
    (states, found), (_, expected) = (e(**inputs, last_state_only=True) for e in (fast, original))
    assert len(states) == 1
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["post_ln", "single_hop", "masked", "nonzero_pad_row"])
def test_a_real_fairseq_host_against_golden(name):
    pytest.importorskip("fairseq")
    modules = pytest.importorskip("graphormer_pretrained.modules")
    config, golden = golden_model(name)
    names = inspect.signature(modules.GraphormerGraphEncoder).parameters.keys() & vars(config)
    encoder = modules.GraphormerGraphEncoder(
        num_encoder_layers=config.num_hidden_layers, **{x: getattr(config, x) for x in names}
    )
    weights = golden["fairseq_weight"]
    encoder.load_state_dict(
        {x: weights[f"encoder.graph_encoder.{x}"] for x in encoder.state_dict()}
    )
    original = copy.deepcopy(encoder)
    assert "tier 1" in gf.explain(gf.accelerate(encoder))
    real = nn.functional.pad(golden["batch"]["x"][:, :, 0] != 0, (1, 0), value=True)
    for model in (original, encoder):
        hidden = model.eval()(golden["batch"])[0][-1].transpose(0, 1)[real]
        hidden.backward(golden["hidden"][real].cos())
    assert_close(hidden, golden["hidden"][real])
    assert_same_gradients(encoder, original)


def test_follows_the_loss_curve_with_an_existing_optimizer(molecules):
    original = host(num_classes=1)
    fast = copy.deepcopy(original)
    optimizers = [torch.optim.SGD(model.parameters(), 2e-4, 0.9) for model in (fast, original)]
    gf.accelerate(fast)
    graphs = [graph | {"y": [graph["num_nodes"] / 10]} for graph in molecules[:40]]
    curves = [[], []]
    for step in range(50):
        batch = COLLATOR(graphs[step % 5 :: 5])
        for model, optimizer, curve in zip((fast, original), optimizers, curves, strict=True):
            optimizer.zero_grad()
            curve.append(model(**batch).loss)
            curve[-1].backward()
            optimizer.step()
    found, expected = (torch.stack(curve).detach() for curve in curves)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    assert found[-5:].sum() < found[:5].sum() / 2


def test_trains_under_trainer(tmp_path):
    fast = gf.accelerate(host(dropout=0.1, attention_dropout=0.1))
    from transformers import Trainer, TrainingArguments

    options = {"max_steps": 12, "learning_rate": 3e-3, "remove_unused_columns": False}
    arguments = TrainingArguments(
        tmp_path, report_to=[], disable_tqdm=True, use_cpu=True, **options
    )
    trainer = Trainer(fast, arguments, COLLATOR, GRAPHS, GRAPHS)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before / 2
    reloaded = type(fast).from_pretrained(tmp_path / "checkpoint-12")
    assert_close(fast.eval()(**COLLATOR(GRAPHS)).logits, reloaded(**COLLATOR(GRAPHS)).logits)


def test_copies_pickles_and_restores():
    original, batch = host(), COLLATOR(GRAPHS)
    expected, random_state = original(**batch).logits, torch.get_rng_state()
    fast = gf.accelerate(gf.accelerate(copy.deepcopy(original)))
    assert torch.equal(torch.get_rng_state(), random_state) and fast.encoder.graph_encoder.training
    assert list(fast.state_dict()) == list(original.state_dict())
    saved = io.BytesIO()
    torch.save(fast, saved)
    for twin in (copy.deepcopy(fast), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        assert "tier 1" in gf.explain(twin)
        assert torch.equal(twin(**batch).logits, fast(**batch).logits)
        assert torch.equal(gf.restore(twin)(**batch).logits, expected)
        assert type(twin.encoder.graph_encoder) is type(original.encoder.graph_encoder)
    assert torch.equal(original(**batch).logits, expected)


def test_under_autocast():
    fast, original = pair()
    with torch.autocast("cpu", torch.bfloat16):
        found = fast(**COLLATOR(GRAPHS))
    found.loss.backward()
    assert_close(
        found.logits, original(**COLLATOR(GRAPHS)).logits, 8 * torch.finfo(torch.bfloat16).eps
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    fast, original = (model.cuda() for model in pair())
    batch = {name: x.cuda() for name, x in COLLATOR(GRAPHS).items()}
    assert_close(fast(**batch).logits, original(**batch).logits)


def test_unknown_models_are_refused():
    for model in (nn.Linear(2, 2), "a path", tiny_model()):
        with pytest.raises(TypeError, match="Graphormer"):
            gf.accelerate(model)


@pytest.mark.parametrize(
    "name, value",
    [("input_nodes", -4), ("in_degree", 600), ("spatial_pos", 512), ("input_edges", 9999)],
)
def test_a_row_outside_its_table_is_named(name, value):
    batch = {key: x.clone() for key, x in COLLATOR(GRAPHS).items()}
    batch[name][2, 0] = value
    with pytest.raises(ValueError, match=f"graph 2: {name} holds {value}"):
        pair()[0](**batch)


@pytest.mark.filterwarnings("ignore:.*gf.explain")
def test_tensors_that_disagree():
    batch = COLLATOR(GRAPHS)
    with pytest.raises(ValueError, match=r"spatial_pos has shape \[4, 29, 30\]"):
        pair()[0](**batch | {"spatial_pos": batch["spatial_pos"][:, 1:]})
