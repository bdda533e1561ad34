"""Whatever a user does to a module takes effect as in plain PyTorch, or is refused by name."""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as hooks
from torch.nn.utils import parametrize, prune

import graphormer_fast as gf
from helpers import assert_close, assert_gradients_close, random_graphs, tiny_config, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*slower route")

BATCH = gf.collate(random_graphs(9, 3, 14), tiny_config())
LINEARS = ["fc1", "fc2", *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out"))]
NORMS = ["self_attn_layer_norm", "final_layer_norm"]
DROPOUTS = ["dropout_module", "activation_dropout_module", "self_attn.dropout_module"]


def layers_of(model):
    return model.encoder.graph_encoder.layers


def plain_attention(module, x, table):
    sizes = BATCH.sizes.tolist()
    projections = (module.q_proj, module.k_proj, module.v_proj)
    q, k, v = (one(x).unflatten(1, (4, -1)).split(sizes) for one in projections)
    biases = table[BATCH.relation_ids.long()].split([n * n for n in sizes])
    weights = [
        (torch.einsum("ihd,jhd->ijh", a * module.scaling, b) + bias.view(n, n, 4)).softmax(1)
        for a, b, bias, n in zip(q, k, biases, sizes, strict=True)
    ]
    dropped = module.dropout_module(torch.cat([one.flatten(0, 1) for one in weights]))
    mixed = [
        torch.einsum("ijh,jhd->ihd", one.view(n, n, 4), values)
        for one, values, n in zip(dropped.split([n * n for n in sizes]), v, sizes, strict=True)
    ]
    return module.out_proj(torch.cat(mixed).flatten(1))


def plain_model(model):
    """Calls each of a layer's parts, and no kernel."""
    x, table = model.encoder.graph_encoder.embed(BATCH, None)
    for layer in layers_of(model):

        def attend(x, layer=layer):
            return plain_attention(layer.self_attn, x, table)

        def feed(x, layer=layer):
            return layer.fc2(layer.activation_dropout_module(layer.activation_fn(layer.fc1(x))))

        for block, norm in ((attend, layer.self_attn_layer_norm), (feed, layer.final_layer_norm)):
            if layer.pre_layernorm:
                x = x + layer.dropout_module(block(norm(x)))
            else:
                x = norm(x + layer.dropout_module(block(x)))
    return model.head(x[BATCH.vnode_tokens])


def assert_acts_as_in_plain_pytorch(model):
    found = []
    for forward in (lambda: model(BATCH), lambda: plain_model(model)):
        model.zero_grad()
        torch.manual_seed(1)
        logits = forward()
        logits.square().sum().backward()
        found.append((logits, {name: x.grad for name, x in model.named_parameters()}))
    assert_close(found[0][0], found[1][0])
    for logits, gradients in found:
        for name in [name for name in gradients if "k_proj" in name and "bias" in name]:
            del gradients[name]  # zero in theory
        with torch.no_grad():
            torch.manual_seed(1)
            assert_close(model(BATCH), logits)
    assert_gradients_close(found[0][1], found[1][1], 3e-5)


class AlwaysOn(nn.Dropout):
    def forward(self, x):
        return F.dropout(x, 0.2, True)


class DropPath(nn.Module):
    def forward(self, x):
        return x * (torch.rand(len(x), 1) > 0.2)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            out = function(*args, **kwargs or {})
        if function is torch.Tensor.detach:
            return out.as_subclass(cls)
        return 2 * out if function in (F.linear, F.layer_norm) else out


def replaced(make):
    def edit(layer, name):
        owner, _, last = name.rpartition(".")
        setattr(layer.get_submodule(owner), last, make(getattr(layer.get_submodule(owner), last)))

    return edit


def on_module(change):
    return lambda layer, name: change(layer.get_submodule(name))


def subclass_weight(module):
    module.weight = nn.Parameter(module.weight.detach().as_subclass(Doubling))


def patch_forward(module):
    module.forward = lambda x: type(module).forward(module, x) * 0.7


ANY = LINEARS + NORMS + DROPOUTS
EDITS = {
    "forward hook": (ANY, on_module(lambda m: m.register_forward_hook(lambda m, i, o: o * 0.8))),
    "pre-hook": (ANY, on_module(lambda m: m.register_forward_pre_hook(lambda m, i: i[0].tanh()))),
    "backward hook": (
        ANY,
        on_module(lambda m: m.register_full_backward_hook(lambda m, i, o: (i[0] * 0.5,))),
    ),
    "patched forward": (ANY, on_module(patch_forward)),
    "wrapper": (ANY, replaced(lambda module: nn.Sequential(module, nn.Softsign()))),
    "always on": (DROPOUTS, replaced(lambda _: AlwaysOn())),
    "drop path": (DROPOUTS, replaced(lambda _: DropPath())),
    "identity": (DROPOUTS + NORMS, replaced(lambda _: nn.Identity())),
    "tensor subclass": (LINEARS + NORMS, on_module(subclass_weight)),
    "pruning": (LINEARS + NORMS, on_module(lambda m: prune.random_unstructured(m, "weight", 0.3))),
    "parametrization": (
        LINEARS + NORMS,
        on_module(lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh())),
    ),
    "no bias": (LINEARS + NORMS, on_module(lambda m: setattr(m, "bias", None))),
    "eps": (NORMS, on_module(lambda m: setattr(m, "eps", 0.5))),
    "rms norm": (NORMS, replaced(lambda _: nn.RMSNorm(32))),
    "activation": (["activation_fn"], replaced(lambda _: nn.PReLU())),
    "learned scale": (["self_attn.scaling"], replaced(lambda x: nn.Parameter(torch.tensor(x)))),
}


@pytest.mark.parametrize("kind", EDITS)
def test_each_edit_of_each_part(kind):
    names, edit = EDITS[kind]
    for name in names:
        model = tiny_model()
        edit(layers_of(model)[-1], name)
        assert_acts_as_in_plain_pytorch(model)


@pytest.mark.parametrize("seed", range(12))
def test_random_edits(seed):
    generator = random.Random(seed)
    model = tiny_model(pre_layernorm=seed % 2 == 1, num_hidden_layers=3).train(seed % 3 > 0)
    places = [(layer, name) for layer in layers_of(model) for name in [*ANY, "activation_fn"]]
    for layer, name in generator.sample(places, 5):
        generator.choice([edit for names, edit in EDITS.values() if name in names])(layer, name)
    assert_acts_as_in_plain_pytorch(model)


@pytest.mark.parametrize(
    "owner, name",
    [(nn.Linear, "forward"), (nn.LayerNorm, "forward"), (nn.Dropout, "__call__"), (F, "linear")],
)
def test_patched_classes_and_functions(monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: original(*given) * 0.9, raising=False)
    assert_acts_as_in_plain_pytorch(tiny_model())


def test_global_backward_hooks():
    def halve(module, d_inputs, _):
        return (d_inputs[0] / 2,) if isinstance(module, nn.LayerNorm) else None

    with hooks.register_module_full_backward_hook(halve):
        assert_acts_as_in_plain_pytorch(tiny_model())


@pytest.mark.parametrize("name", ["", "self_attn", "self_attn.out_proj", "fc1", "final_layer_norm"])
def test_a_hook_on_the_last_layer_sees_every_token(name):
    model, seen = tiny_model(), []
    expected = model(BATCH)
    module = layers_of(model)[-1].get_submodule(name)
    module.register_forward_hook(lambda module, inputs, out: seen.append(len(out)))
    assert_close(model(BATCH), expected)
    assert seen == [BATCH.num_tokens]


def test_scale_grad_by_freq_is_refused():
    model = tiny_model()
    model.encoder.graph_encoder.graph_attn_bias.edge_encoder.scale_grad_by_freq = True
    with pytest.raises(ValueError, match="edge_encoder has scale_grad_by_freq"):
        model(BATCH)


def test_one_warning_and_an_explanation():
    model = tiny_model(num_hidden_layers=4).eval()
    with torch.no_grad():
        assert "layers.0 to 3" in gf.explain(model) and "step by step" not in gf.explain(model)
    edited = copy.deepcopy(model)
    for layer in layers_of(edited)[2:]:
        layer.fc1.register_forward_hook(lambda *_: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for one in (model, edited, edited):
            one(BATCH)
    (warning,) = caught
    assert str(warning.message).startswith("layers.2.fc1 has a hook")
    assert "step by step: fc1 has a hook" in gf.explain(edited)
    assert "plain PyTorch: the kernels cannot take torch.float64" in gf.explain(model.double())
