"""A replaced module returns the host's values and gradients at every position."""

import argparse
import copy
import gc
import itertools
import os
import random
import threading
import time
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_forks import (
    EXAMPLE,
    HEADS,
    WIDTH,
    Fork,
    Joint,
    Layer,
    PairMask,
    PreNorm,
    Scaled,
    Sdpa,
    Separate,
    accelerated,
    assert_same,
    make_batch,
    per_node,
    plain_mean,
    tier,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphormer_fast as gf
from graphormer_fast.hosts import capture, program
from graphormer_fast.hosts.replacement import replacement_of
from helpers import assert_close

ARGS = argparse.Namespace(temperature=1.0)


class Tempered(Separate):
    def weights(self, scores):
        return (scores / ARGS.temperature).softmax(-1)


class SelfOnly(Joint):
    """Padding attends to itself alone."""

    @staticmethod
    def arguments(bias, pad):
        hidden = (pad[:, None] | pad[..., None]) & ~torch.eye(pad.shape[1], dtype=torch.bool)
        return {"bias": bias.masked_fill(hidden[:, None], -torch.inf)}


class Gated(PreNorm):
    def forward(self, x, **given):
        return super().forward(x, **given) * (1.5 - given["pad"].float())[..., None]


POOLS = {
    "first": lambda x, pad: x[:, 0],
    "masked": lambda x, pad: (x * ~pad[..., None]).sum(1),
    "mean": plain_mean,
    "maximum": lambda x, pad: (x + torch.arange(x.shape[1])[:, None] / 64).amax(1),
    "all": per_node,
}


class RandomHost(Fork):
    """Its padded rows are equal but have unequal sources: tables by position that start at zero."""

    def __init__(self, attention, layer):
        super().__init__(attention, layer)
        self.places = nn.Parameter(torch.zeros(16, WIDTH))
        self.pair_places = nn.Parameter(torch.zeros(HEADS, 16, 16))
        self.learns_pairs, self.reentrant = False, None

    def forward(self, batch):
        n = batch["atoms"].shape[1]
        x, bias = self.atoms(batch["atoms"]) + self.places[:n], self.biases[0](batch)
        given = self.arguments(
            bias + self.pair_places[:, :n, :n] if self.learns_pairs else bias, batch["pad"]
        )
        for layer in self.layers:

            def run(x, *values, layer=layer):
                return layer(x, **dict(zip(given, values, strict=True)))

            if self.reentrant is None:
                x = run(x, *given.values())
            else:
                x = checkpoint(run, x, *given.values(), use_reentrant=self.reentrant)
        return self.head(self.pool(x, batch["pad"]))


def random_batch(draw):
    """Padding on either side, and real atoms that are masked or dropped as keys."""
    sizes = [draw.randint(2, 12) for _ in range(draw.randint(2, 4))]
    batch = make_batch(*sizes, seed=draw.getrandbits(16))
    batch["pad"] = batch["atoms"] == 0
    for graph, size in enumerate(sizes):
        if draw.random() < 0.5:
            hole = draw.choice([size - 1, draw.randrange(1, size)])
            batch["pad"][graph, hole] = True
            batch["atoms"][graph, hole] *= draw.random() < 0.5
    if draw.random() < 0.4:
        batch = {name: x.flip(1, 2) if name == "hops" else x.flip(1) for name, x in batch.items()}
    return batch


@pytest.mark.filterwarnings("error:layers.*gf.explain", "ignore:the model.*gf.explain")
@pytest.mark.parametrize(
    "attention, layer",
    [(Tempered, Layer), (SelfOnly, PreNorm), (PairMask, Layer), (Sdpa, Gated), (Scaled, PreNorm)],
)
def test_random_hosts(attention, layer, monkeypatch):
    draw, original = random.Random(attention.__name__), RandomHost(attention, layer)
    accelerated_once = accelerated(original, example=random_batch(draw))
    for _ in range(12):
        fast = copy.deepcopy(accelerated_once)
        for _ in range(3):
            monkeypatch.setattr(ARGS, "temperature", draw.choice([1.0, 0.5]))
            pool, reentrant = (
                draw.choice(list(POOLS.values())),
                draw.choice([None, None, False, True]),
            )
            learns_pairs, batch = draw.random() < 0.5, random_batch(draw)
            for model in (fast, original):
                model.pool, model.reentrant, model.learns_pairs = pool, reentrant, learns_pairs
            assert_same(fast, original, batch)
            assert_close(fast.places.grad, original.places.grad)
            if learns_pairs:
                assert_close(fast.pair_places.grad, original.pair_places.grad)
            with torch.inference_mode():
                assert_close(fast(batch), original(batch))


@pytest.mark.parametrize("attention", [Separate, SelfOnly, Scaled])
@pytest.mark.parametrize(
    "side", [lambda x: x, lambda x: x.flip(1, 2) if x.dim() == 3 else x.flip(1)]
)
def test_equal_padding_is_computed_once_for_each_graph(attention, side, monkeypatch):
    fast, counts, pack = accelerated(Fork(attention).eval()), [], program.PaddedScores.packing

    def counted(*arguments):
        packing, packed = pack(*arguments)
        counts.append(len(packed[0]))
        return packing, packed

    monkeypatch.setattr(program.PaddedScores, "packing", counted)
    for _ in range(2):
        fast({name: side(x) for name, x in EXAMPLE.items()}).sum().backward()
    assert counts == [EXAMPLE["atoms"].count_nonzero() + 4] * 4


def test_a_new_shape_or_mode_needs_no_trace(monkeypatch):
    original = Fork().eval()
    fast = accelerated(original)
    monkeypatch.setattr(capture, "Trace", None)
    assert_same(fast, original, make_batch(40, 2, 17))
    with torch.no_grad():
        assert_close(fast(make_batch(3, 5)), original(make_batch(3, 5)))


def test_one_large_graph_gets_a_table():
    original = Fork().eval()
    fast, batch = accelerated(original, example=make_batch(70)), make_batch(80, seed=1)
    assert tier(fast) == 1
    assert_same(fast, original, batch)


def with_dropout(model):
    for layer in model.layers:
        layer.drop.p = layer.attention.drop.p = 0.3
    return model


def test_gradients_under_dropout_are_those_of_the_masks_that_were_drawn():
    model = with_dropout(RandomHost(Separate, Layer)).double()
    batch, model.pool = EXAMPLE | {"pad": EXAMPLE["atoms"] == 0}, per_node
    fast, direction = accelerated(model, example=batch), torch.randn(5, 9, 3).double()

    def loss(shift):
        twin = copy.deepcopy(fast)
        twin.places.data += shift  # all rows alike, so that the padding stays equal
        torch.manual_seed(0)
        return (twin(batch) * direction).sum(), twin

    shift, (value, twin) = torch.randn(WIDTH).double(), loss(0)
    value.backward()
    slope = (loss(1e-6 * shift)[0] - loss(-1e-6 * shift)[0]) / 2e-6
    assert_close((twin.places.grad @ shift).sum(), slope)


@pytest.mark.parametrize("reentrant", [False, True])
def test_other_calls_between_a_checkpointed_pass_and_its_backward_pass(reentrant):
    model = with_dropout(RandomHost(Separate, Layer))
    model.pool, model.reentrant = plain_mean, reentrant
    batch, other = ({**x, "pad": x["atoms"] == 0} for x in (EXAMPLE, make_batch(3, 7)))
    gradients = []
    for is_interrupted in (False, True):
        fast = accelerated(model, example=batch)
        torch.manual_seed(0)
        out = fast(batch)
        if is_interrupted:
            fast.eval()(other)
            fast.train()(other).sum().backward()
            fast.zero_grad()
        out.square().sum().backward()
        gradients.append(
            torch.cat([x.grad.flatten() for x in fast.parameters() if x.grad is not None])
        )
    assert_close(*gradients)


def test_a_query_without_keys_gets_the_hosts_nan():
    original = Fork(pool=per_node)
    batch = EXAMPLE | {"atoms": EXAMPLE["atoms"] * torch.tensor([1, 0, 1, 1, 1])[:, None]}
    found, expected = accelerated(original)(batch), original(batch)
    assert expected[1].isnan().all()
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    "write",
    [
        lambda bias: bias.data.mul_(2),
        lambda bias: bias.detach().numpy().__imul__(2),
        lambda bias: bias[:, :, 0].add_(bias[:, :, 1]),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_to_the_bias_between_layers(write, mode):
    class Writing(Fork):
        def run_layer(self, layer, x, given):
            if not torch.is_grad_enabled():
                write(given["bias"])
            return x.add_(layer(x.clone(), **given))

    original = Writing()
    fast = accelerated(original)
    with mode():
        assert_close(fast(EXAMPLE), original(EXAMPLE))


def test_the_gradient_of_a_bias_that_the_model_keeps():
    class Keeping(Fork):
        def run_layer(self, layer, x, given):
            self.kept = given["bias"]
            return layer(x, **given)

    original = Keeping()
    models = accelerated(original), original
    assert_close(*(torch.autograd.grad(m(EXAMPLE).sum(), m.kept)[0] for m in models))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def test_a_backward_pass_of_the_hosts_own():
    class Outside(Fork):
        def run_layer(self, layer, x, given):
            return layer(x, bias=Reversed.apply(given["bias"]), pad=given["pad"])

    class Inside(Layer):
        def feed(self, x):
            return Reversed.apply(super().feed(x))

    for original in (Outside(), Fork(layer=Inside)):
        assert_same(accelerated(original), original, EXAMPLE)


# Python state

STATE = {"temperature": 1.0, "calls": 0, "factor": torch.ones(())}
TEMPERATURE = 1.0


class Schedule:
    __slots__ = ("step",)
    floor = 1.0

    def __init__(self):
        self.step = 0

    @property
    def value(self):
        return self.floor + self.step


def closure():
    value = 1.0

    def change():
        nonlocal value
        value += 1

    return (lambda _: value), (lambda _: change())


def count(_):
    STATE["calls"] += 1
    return 1.0


def set_global(_):
    global TEMPERATURE
    TEMPERATURE += 1


# How a layer reads its temperature, and what changes it.
READS = {
    "global": (lambda _: TEMPERATURE, set_global),
    "dict": (lambda _: STATE["temperature"], lambda _: STATE.update(temperature=3.0)),
    "object": (lambda self: self.schedule.value, lambda self: setattr(self.schedule, "step", 2)),
    "class": (lambda self: self.schedule.value, lambda _: setattr(Schedule, "floor", 2.0)),
    "closure": closure(),
    "new attribute": (
        lambda self: getattr(self, "heat" + "ing", 1),
        lambda self: setattr(self, "heating", 2),
    ),
    "tensor": (lambda _: STATE["factor"], lambda _: STATE["factor"].data.fill_(2)),
    "environment": (
        lambda _: float(os.environ.get("GF_TEST_HEAT", 1)),
        lambda _: os.environ.update(GF_TEST_HEAT="2"),
    ),
}


def reading(function):
    class Heated(Layer):
        def __init__(self, attention):
            super().__init__(attention)
            self.schedule = Schedule()

        def feed(self, x):
            return super().feed(x) / function(self)

    return Fork(layer=Heated)


@pytest.mark.filterwarnings("error:.*gf.explain")
@pytest.mark.parametrize("name", READS)
def test_python_state_takes_effect(name, monkeypatch):
    monkeypatch.setenv("GF_TEST_HEAT", "1")
    read, change = READS[name]
    original = reading(read)
    fast = accelerated(original)
    before = fast(EXAMPLE)
    for layer in (*fast.layers, *original.layers):
        change(layer)
    assert_same(fast, original, EXAMPLE)
    assert tier(fast) == 2 and not torch.allclose(before, fast(EXAMPLE))


LOCAL, COUNTER = threading.local(), itertools.count()


@pytest.mark.parametrize(
    "read, reason",
    [
        (count, "stores STATE"),
        (lambda _: 1 + 0 * time.time(), "uses time.time"),
        (lambda _: 1 + 0 * random.random(), "uses random.random"),
        (lambda _: 1 + 0 * np.random.rand(), "uses np.random.rand"),
        (lambda _: 1 + 0 * next(COUNTER), "uses COUNTER"),
        (lambda _: getattr(LOCAL, "heat", 1), "uses LOCAL"),
        (lambda _: 1 + torch.is_grad_enabled(), "reads is_grad_enabled"),
        (lambda _: print(end="") or 1, "calls print"),
    ],
)
def test_a_layer_whose_state_cannot_be_watched_keeps_its_code(read, reason):
    original = reading(read)
    fast = accelerated(original)
    assert tier(fast) == 3 and reason in gf.explain(fast), gf.explain(fast)
    calls = STATE["calls"]
    assert_same(fast, original, EXAMPLE)
    assert STATE["calls"] - calls == 4 * (read is count)


def test_state_that_changes_at_every_step_is_traced_a_few_times(monkeypatch):
    original = Fork(Tempered)
    del original.layers[1]
    fast = accelerated(original)
    for replacement in filter(None, map(replacement_of, fast.modules())):
        replacement._budget = 1
    with pytest.warns(UserWarning, match="change too often"):
        for step in range(4):
            monkeypatch.setattr(ARGS, "temperature", 2.0 + step)
            assert_same(fast, original, EXAMPLE)


# No trace of `accelerate`


class Restless(Fork):
    """It writes into its batch, counts its calls and draws random numbers, also in eval mode."""

    def __init__(self):
        super().__init__()
        self.calls, self.log = 0, {"sizes": []}
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, batch):
        batch["hops"] += 2
        self.calls += 1
        self.steps += 1
        self.log["sizes"].append(len(batch["atoms"]))
        return F.dropout(super().forward(batch)) + torch.rand(3) + torch.randn_like(self.steps)


def test_accelerate_leaves_no_trace():
    model, batch, fired = Restless(), copy.deepcopy(EXAMPLE), []
    for part in model.modules():
        part.register_forward_hook(lambda *_: fired.append(1))
    model.layers[0].eval()
    modes, state = [x.training for x in model.modules()], torch.get_rng_state()
    gf.accelerate(model, lambda: model(batch).sum().backward())
    assert not fired and (model.calls, model.steps, model.log) == (0, 0, {"sizes": []})
    assert [x.training for x in model.modules()] == modes
    assert all(x.grad is None for x in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(batch, EXAMPLE)


def test_another_thread_never_draws_a_number_twice():
    drawn, is_done = [], threading.Event()

    def draw():
        while not is_done.wait(0.002):
            drawn.extend([torch.randint(2**62, ()).item(), random.random(), np.random.rand()])

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        fast = accelerated(reading(lambda _: 1.25))
        fast(make_batch(4))
    finally:
        is_done.set()
        thread.join()
    assert len(set(drawn)) == len(drawn) > 30


def test_a_dropped_model_is_freed():
    fast = accelerated(Fork())
    fast(EXAMPLE).sum().backward()
    references = [weakref.ref(x) for x in (fast, *fast.parameters())]
    del fast
    gc.collect()
    assert not any(reference() is not None for reference in references)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch is too old")
def test_the_new_switch_for_tf32():
    original, matmul = reading(lambda _: 1.75), torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert_same(accelerated(original), original, EXAMPLE)
    finally:
        matmul.fp32_precision = before
