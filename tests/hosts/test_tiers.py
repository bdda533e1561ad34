"""Forks that no registry knows: each is exact on its tier, or refused with the reason."""

import copy
import functools
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_forks import (
    EXAMPLE,
    HEADS,
    WIDTH,
    Cosine,
    Distances,
    Fork,
    Hops,
    Inline,
    Joint,
    Layer,
    Modern,
    PairMask,
    PreNorm,
    Scaled,
    Sdpa,
    Separate,
    Shifted,
    ShiftedInPlace,
    SpelledOut,
    Tidy,
    TokensFirst,
    Torchs,
    TorchsTokensFirst,
    WithBatchNorm,
    WithDropPath,
    WithMean,
    Zeroed,
    accelerated,
    assert_same,
    assert_same_later,
    heads_of,
    make_batch,
    per_node,
    plain_mean,
    tier,
)
from torch import nn

import graphormer_fast as gf
from helpers import assert_close

pytestmark = pytest.mark.filterwarnings("error:.*gf.explain")


@pytest.mark.parametrize(
    "options, expected, reason",
    [
        ({"biases": 2}, 1, ""),
        ({"attention": Torchs, "layer": PreNorm, "biases": 2}, 2, "no table"),
        ({"attention": PairMask}, 1, ""),
        ({"attention": Shifted}, 1, ""),
        ({"attention": ShiftedInPlace}, 1, ""),
        ({"attention": TorchsTokensFirst}, 2, "no table"),
        ({"attention": Joint, "layer": PreNorm}, 2, "no table"),
        ({"attention": TokensFirst}, 2, "no table"),
        ({"attention": Sdpa, "bias": Distances}, 2, "no table"),
        ({"attention": Cosine, "layer": Modern}, 2, "layers.0 "),
        ({"layer": WithDropPath}, 2, "layers.0 "),
        ({"attention": Zeroed}, 1, ""),
        ({"attention": SpelledOut}, 1, ""),
        ({"attention": Scaled}, 2, "multiplies its attention scores or weights"),
        ({"layer": WithBatchNorm}, 3, "BatchNorm"),
        ({"layer": WithMean, "attention": Torchs}, 3, "mixes tokens"),
    ],
)
def test_forks_match_at_every_position(options, expected, reason):
    original = Fork(**options, pool=per_node)
    fast = accelerated(original)
    assert tier(fast) == expected and reason in gf.explain(fast), gf.explain(fast)
    assert_same_later(fast, original)


def test_a_stored_loss_that_reads_the_padding():
    class Penalized(Fork):
        def run_layer(self, layer, x, given):
            self.penalty = x.square().mean()
            return super().run_layer(layer, x, given)

    original = Penalized()
    fast = accelerated(original)
    assert not hasattr(fast, "penalty")
    assert_same(fast, original, EXAMPLE, lambda model, batch: model(batch) + model.penalty)


@pytest.mark.parametrize(
    "attention, sizes",
    [(Separate, (4, 2, 3, 1)), (TorchsTokensFirst, (4, 2, 3, 1)), (TokensFirst, (WIDTH, 3, 9))],
)
def test_an_example_whose_sizes_coincide(attention, sizes):
    original = Fork(attention)
    fast = accelerated(original, example=make_batch(*sizes))
    assert tier(fast) <= 2
    assert_same(fast, original, EXAMPLE)


def test_an_example_of_one_graph():
    original = Fork(pool=plain_mean)
    assert_same(accelerated(original, example=make_batch(6)), original, EXAMPLE)


def test_a_bias_in_the_models_own_forward():
    def call(model, batch):
        return model(atoms=batch["atoms"], hops=batch["hops"])

    original = Tidy()
    fast = accelerated(original, call)
    assert tier(fast) == 1, gf.explain(fast)
    assert_same_later(fast, original, call)


def test_a_model_that_changes_its_batch():
    original, example = Inline(), SimpleNamespace(**EXAMPLE)
    fast = accelerated(original, example=example)
    assert example.atoms is EXAMPLE["atoms"]
    assert_same_later(fast, original, lambda model, batch: model(SimpleNamespace(**batch)))


@functools.cache
def head_axes():
    return HEADS, -1


class Everyday(Separate):
    """Sizes as Python numbers, a cached helper, NumPy's square root and a tensor as the scale."""

    def forward(self, x, bias, pad):
        shape = len(x), int(x.shape[1]), *head_axes()
        q, k, v = (y(x).view(shape).transpose(1, 2) for y in (self.q, self.k, self.v))
        scores = (q @ k.mT / np.sqrt(q.shape[-1]) + bias) / torch.tensor([4.0]).sqrt()
        weights = scores.masked_fill(pad.data[:, None, None], -1e9).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


def test_everyday_python_in_a_layer():
    original = Fork(Everyday, pool=per_node)
    fast = accelerated(original)
    assert tier(fast) == 2 and "len" not in globals()
    assert_same_later(fast, original)


class OwnTable(Separate):
    @staticmethod
    def arguments(bias, pad):
        return {"hops": (bias[:, 0] > 0).long() + (bias[:, 1] > 0), "pad": pad}

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, HEADS)

    def forward(self, x, hops, pad):
        return super().forward(x, self.table(hops).movedim(3, 1), pad)


class Library(nn.TransformerEncoderLayer):
    def __init__(self, _):
        super().__init__(WIDTH, HEADS, 32, 0.0, batch_first=True)

    def forward(self, x, bias, pad):
        return super().forward(x, bias, pad)


@pytest.mark.parametrize("options", [(OwnTable, Layer), (Torchs, Library)])
def test_a_table_in_each_layer_and_torchs_own_layer(options):
    original = Fork(*options)
    fast = accelerated(original)
    assert tier(fast) <= 2
    assert_same_later(fast, original)


class Unreachable(Hops):
    """Reads other pairs, but only for a value that the example lacks."""

    def forward(self, batch):
        hops = batch["hops"]
        return super().forward({"hops": hops.where(hops != 99, (hops % 99).amax((1, 2), True))})


class Symmetric(Hops):
    def forward(self, batch):
        return super().forward(batch) + super().forward(batch).mT


@pytest.mark.parametrize("bias", [Unreachable, Symmetric])
def test_a_bias_that_reads_other_pairs_stays_padded(bias):
    original = Fork(bias=bias)
    fast, batch = accelerated(original), make_batch(7, 4, 9)
    assert re.search("biases.0 +the host's own code", gf.explain(fast))
    batch["hops"][:, 0, 1] = 99 if bias is Unreachable else 7
    assert_same(fast, original, batch)


class Sparse(nn.Module):
    """Attends along a mask of the user's."""

    def __init__(self):
        super().__init__()
        self.layer = Layer(PairMask())

    def forward(self, x, mask):
        return self.layer(x, bias=x.new_zeros(*mask.shape, HEADS), mask=mask)


@pytest.mark.parametrize(
    "rows",
    [
        ["1100", "1100", "0010", "0000"],  # a lone atom comes last
        ["1110", "1110", "1110", "0110"],  # a sink, which no node attends to
        ["0110", "0000", "1100", "0000"],  # a source, which attends to no node
    ],
)
def test_real_nodes_that_look_like_padding(rows):
    pad = EXAMPLE["atoms"] == 0
    example = torch.randn(*pad.shape, WIDTH), PairMask.arguments(pad[..., None, None], pad)["mask"]
    original = Sparse()
    fast = accelerated(original, lambda model, batch: model(*batch), example)
    mask = torch.tensor([[list(map(float, row)) for row in rows]])
    x = torch.randn(2, 4, WIDTH)
    assert_same(fast, original, (x, mask.repeat(2, 1, 1)), lambda model, batch: model(*batch))


class Maps(Separate):
    def forward(self, x, bias, pad):
        return self.attend(x, bias, pad)


class MapLayer(Layer):
    def forward(self, x, **given):
        y, maps = self.attention(x, **given)
        x = self.first(x + y)
        return self.second(x + self.feed(x)), maps


class MapFork(Fork):
    def __init__(self):
        super().__init__(Maps, MapLayer)

    def forward(self, batch, with_maps=False, pooled=None):
        x, pad, maps = self.atoms(batch["atoms"]), batch["atoms"] == 0, []
        bias = self.biases[0](batch)
        for layer in self.layers:
            x, weights = layer(x, bias=bias, pad=pad)
            maps.append(weights)
        return torch.stack(maps) if with_maps else x[:, 0] if pooled is None else x.mean(pooled)


@pytest.mark.parametrize("flag", [{"with_maps": True}, {"pooled": 1}])
def test_a_call_that_the_example_did_not_make(flag):
    original = MapFork()
    fast = accelerated(original)
    assert tier(fast) == 1
    assert_same(fast, original, EXAMPLE)
    assert_same(fast, original, EXAMPLE, lambda model, batch: model(batch, **flag))


def with_weights(function):
    return type("Edited", (Separate,), {"weights": function})


def stored(self, scores):
    self.last = weights = scores.softmax(-1)
    return weights


def test_stored_maps_are_computed_when_they_are_read():
    original = Fork(with_weights(stored))
    fast = accelerated(original)
    assert tier(fast) == 1 and not hasattr(fast.layers[0].attention, "last")

    def with_penalty(model, batch):
        return model(batch) + model.layers[1].attention.last.square().mean()

    assert_same(fast, original, EXAMPLE, with_penalty)
    for model in (fast, original):
        model(EXAMPLE)
        model.layers[0].attention.q.weight.data.add_(1)
    assert_close(*(model.layers[0].attention.last for model in (fast, original)))


def counted(self, scores):
    self.calls = getattr(self, "calls", 0) + 1
    return scores.softmax(-1)


def checked(self, scores):
    assert not scores.isnan().any()
    return scores.softmax(-1)


def windowed(self, scores):
    tokens = scores.shape[-1]
    far = torch.ones(tokens, tokens, dtype=torch.bool, device=scores.device).triu(5)
    return (scores.masked_fill(far, -math.inf) if tokens > 8 else scores).softmax(-1)


class FromQueries(Separate):
    def forward(self, x, bias, pad):
        return super().forward(x, bias * heads_of(self.q(x)).sum(-1, keepdim=True), pad)


@pytest.mark.parametrize(
    "attention, reason",
    [
        (with_weights(lambda _, s: s.softmax(-1) + 2), "weights after the softmax, with add"),
        (with_weights(lambda _, s: s.clamp(-50, 50).softmax(-1)), "applies clamp to its attention"),
        (with_weights(lambda _, s: s.softmax(-2).nan_to_num()), "another axis than the keys"),
        (
            with_weights(lambda _, s: (s - s.amax(1, True)).softmax(-1)),
            "another axis than the keys",
        ),
        (
            with_weights(lambda _, s: s.exp() / (s.exp().sum(-1, True) + 1)),
            "otherwise than a softmax",
        ),
        (with_weights(counted), "stores self.calls in every call. A replaced module's code"),
        (with_weights(checked), "decides something in Python"),
        (with_weights(windowed), "computes something else for 5 graphs of 9 tokens"),
        (FromQueries, "bias that depends on its hidden states"),
    ],
)
def test_refusals_name_the_module_and_change_nothing(attention, reason):
    model = Fork(attention, WithBatchNorm)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    with pytest.raises(ValueError, match=rf"layers\.0\.attention .*{reason}"):
        gf.accelerate(model, lambda: model(EXAMPLE))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    for part, twin in zip(model.modules(), before.modules(), strict=True):
        assert type(part) is type(twin) and vars(part).keys() == vars(twin).keys()
        assert part.training and not part._forward_hooks and not part._forward_pre_hooks


class LikeDgls(PairMask):
    attn_bias_type, feat_size, num_heads = "add", WIDTH, HEADS

    def forward(self, x, attn_bias, attn_mask):
        return super().forward(x, attn_bias, 1 - attn_mask.float())


class DglsLayer(Layer):
    def forward(self, x, attn_bias, attn_mask):
        return super().forward(x, attn_bias=attn_bias, attn_mask=attn_mask)


def test_a_known_layer_needs_no_example():
    original, pad = DglsLayer(LikeDgls()), EXAMPLE["atoms"] == 0
    fast = gf.accelerate(copy.deepcopy(original))
    given = torch.randn(5, 9, WIDTH), torch.randn(5, 9, 9, HEADS), pad[:, None].expand(5, 9, 9)
    assert_same(fast, original, given, lambda layer, batch: layer(*batch))

    model = Fork(pool=plain_mean)
    model.layers = nn.ModuleList([original])
    model.arguments = lambda bias, _: {"attn_bias": bias.movedim(1, 3), "attn_mask": given[2]}
    fast = gf.accelerate(copy.deepcopy(model))
    assert "1 of 1 layers replaced" in gf.explain(fast)
    assert_same(fast, model, EXAMPLE)


def test_bad_examples():
    model, maps = Fork(with_weights(lambda _, s: s.sigmoid())), MapFork()
    with pytest.raises(TypeError, match="pass example="):
        gf.accelerate(model)
    with pytest.raises(TypeError, match="must be a function"):
        gf.accelerate(model, EXAMPLE)
    with pytest.raises(ValueError, match="ran no softmax attention"):
        gf.accelerate(model, lambda: model(EXAMPLE))
    with pytest.raises(ValueError, match=r"layers\.0\.attention returns attention maps"):
        gf.accelerate(maps, lambda: maps(EXAMPLE, with_maps=True))
