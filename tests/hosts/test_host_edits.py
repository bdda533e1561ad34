"""Whatever is done to a host, before or after `accelerate`, takes effect as in plain PyTorch."""

import copy
import functools
import random
import warnings

import pytest
import small_forks
import torch
import torch.nn.functional as F
from small_forks import EXAMPLE, WIDTH, Fork, accelerated, assert_same, plain_mean, tier
from torch import nn
from torch.nn.utils import parametrize, prune

import graphormer_fast as gf
from graphormer_fast.compat import hf
from helpers import assert_close, random_graphs, tiny_model, transformers_peer

BATCH = hf.GraphormerDataCollator(on_the_fly_processing=True, multi_hop_max_dist=5)(
    random_graphs(12, 1, 17, 7)
)


def logits(model, batch):
    return model(**batch).logits


@functools.cache
def _transformers():
    model = tiny_model()
    original = transformers_peer().model(model.config, model.state_dict())
    return gf.accelerate(copy.deepcopy(original)), original


def transformers_pair():
    return map(copy.deepcopy, _transformers())


def layer_of(model, depth=1):
    return model.encoder.graph_encoder.layers[depth]


@pytest.mark.parametrize(
    "name",
    [
        "layers.1.activation_fn",
        "layers.0.dropout_module",
        "layers.0.self_attn.attention_dropout_module",
        "layers.1.fc1",
        "graph_attn_bias.spatial_pos_encoder",
    ],
)
def test_a_hook_sees_the_hosts_tensor_and_takes_effect(name):
    seen = []

    def hook(module, args, out):
        seen.append(out[0] if isinstance(out, tuple) else out)
        return (1.5 * out[0], *out[1:]) if isinstance(out, tuple) else 1.5 * out

    fast, original = transformers_pair()
    handles = [
        model.encoder.graph_encoder.get_submodule(name).register_forward_hook(hook)
        for model in (fast, original)
    ]
    with pytest.warns(UserWarning, match=f"{name} has a hook") as caught:
        for _ in range(2):
            seen.clear()
            assert_same(fast, original, BATCH, logits)
    assert len(caught) == 1
    assert_close(seen[0], seen[len(seen) // 2])
    handles[0].remove()
    assert tier(fast) == 1


def differ_in_training(model):
    class Edited(type(layer_of(model))):
        def forward(self, x, **options):
            return super().forward(x, **options)[0] * (1 + self.training), None

    layer_of(model).__class__ = Edited


def differ_on_large_graphs(model):
    class Edited(type(layer_of(model).self_attn)):
        def apply_sparse_mask(self, weights, queries, keys, graphs):
            return weights / 2 if queries > 14 else weights

    layer_of(model).self_attn.__class__ = Edited


def ignore_the_edges(model):
    class Edited(type(model.encoder.graph_encoder.graph_attn_bias)):
        def forward(self, nodes, bias, spatial_pos, edges, edge_types):
            return super().forward(nodes, bias, spatial_pos, edges * 0, edge_types)

    model.encoder.graph_encoder.graph_attn_bias.__class__ = Edited


def scale_by_frequency(model):
    model.encoder.graph_encoder.graph_attn_bias.spatial_pos_encoder.scale_grad_by_freq = True


@pytest.mark.filterwarnings("ignore:.*gf.explain")
@pytest.mark.parametrize(
    "edit", [differ_in_training, differ_on_large_graphs, ignore_the_edges, scale_by_frequency]
)
def test_edited_copies_of_a_known_host(edit):
    _, original = transformers_pair()
    edit(original)
    fast = gf.accelerate(copy.deepcopy(original))
    for training in (False, True):
        assert_same(fast.train(training), original.train(training), BATCH, logits)


def test_every_hidden_state_has_the_hosts_gradient():
    gradients = []
    for model in transformers_pair():
        out = model(**BATCH)
        gradients.append(torch.autograd.grad(out.hidden_states[-1].sin().sum(), out.hidden_states))
    for found, expected in zip(*gradients, strict=True):
        assert_close(found, expected)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.a, self.b = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


class AlwaysScaled(nn.Dropout):
    def forward(self, x):
        return x * 0.7


def mix_tokens(module, args, out):
    return out + out.mean(1, keepdim=True)


EDITS = {
    "lora": lambda model, layer: setattr(layer.attention, "v", Lora(layer.attention.v)),
    "dropout": lambda model, layer: setattr(layer, "drop", AlwaysScaled()),
    "identity": lambda model, layer: setattr(layer.attention, "drop", nn.Identity()),
    "drop path": lambda model, layer: setattr(layer, "drop", small_forks.DropPath()),
    "activation": lambda model, layer: setattr(layer, "activation", nn.Mish()),
    "eps": lambda model, layer: setattr(layer.first, "eps", 0.1),
    "batch norm": lambda model, layer: setattr(layer, "second", small_forks.BatchNorm(WIDTH)),
    "hook": lambda model, layer: layer.up.register_forward_hook(mix_tokens),
    "layer hook": lambda model, layer: layer.register_forward_hook(mix_tokens),
    "backward hook": lambda model, layer: layer.down.register_full_backward_hook(
        lambda module, inputs, outputs: (2 * inputs[0],)
    ),
    "patch": lambda model, layer: setattr(layer.attention.out, "forward", torch.sin),
    "prune": lambda model, layer: prune.l1_unstructured(layer.attention.q, "weight", 0.5),
    "parametrize": lambda model, layer: parametrize.register_parametrization(
        layer.down, "weight", nn.Tanh()
    ),
    "pool": lambda model, layer: setattr(model, "pool", plain_mean),
    "bias": lambda model, layer: setattr(model.biases[0].table, "padding_idx", 2),
    "append": lambda model, layer: model.layers.append(small_forks.WithMean(layer.attention)),
}


@pytest.mark.parametrize("seed", range(len(EDITS) // 2))
def test_random_edits_before_and_after(seed):
    """Over all seeds, each edit is made once before and once after."""
    names = random.Random(0).sample(sorted(EDITS), len(EDITS))
    before, after = (names[2 * at : 2 * at + 2] for at in (seed, (seed + 3) % (len(EDITS) // 2)))
    original = Fork()
    fast = copy.deepcopy(original)

    def edit(chosen):
        for model in (fast, original):
            torch.manual_seed(seed)
            for name in chosen:
                EDITS[name](model, model.layers[torch.randint(2, ())])

    edit(before)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gf.accelerate(fast, lambda: fast(EXAMPLE))
        assert_same(fast, original, EXAMPLE)
        edit(after)
        for training in (True, False):
            assert_same(fast.train(training), original.train(training), EXAMPLE)
    assert sum("gf.explain" in str(warning.message) for warning in caught) <= 1


@pytest.mark.parametrize(
    "owner, name, value",
    [
        (nn.Linear, "forward", lambda self, x: F.linear(x.tanh(), self.weight, self.bias)),
        (F, "gelu", lambda x, approximate: x.sin()),
        (small_forks, "heads_of", lambda x: x.unflatten(-1, (4, 4)).transpose(1, 2) * 2),
    ],
)
def test_patches_of_classes_and_functions(monkeypatch, owner, name, value):
    original = Fork()
    fast = accelerated(original)
    monkeypatch.setattr(owner, name, value)
    assert_same(fast, original, EXAMPLE)


def test_a_global_hook():
    original, seen = Fork(), []
    fast = accelerated(original)
    with (
        nn.modules.module.register_module_forward_hook(lambda part, *_: seen.append(type(part))),
        pytest.warns(UserWarning, match="global hook"),
    ):
        fast(EXAMPLE)
    assert seen.count(nn.GELU) == 2


@pytest.mark.filterwarnings("error")
def test_lora_keeps_the_packed_tokens():
    original = Fork()
    fast = accelerated(original)
    for model in (fast, original):
        torch.manual_seed(0)
        EDITS["lora"](model, model.layers[0])
    assert tier(fast) == 2
    assert_same(fast, original, EXAMPLE)
