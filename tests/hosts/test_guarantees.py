"""What users do with any model, on each tier."""

import copy
import functools
import pickle
import sys

import pytest
import torch
from small_forks import (
    EXAMPLE,
    WIDTH,
    Cosine,
    Distances,
    Fork,
    Modern,
    Sdpa,
    Separate,
    Torchs,
    WithBatchNorm,
    accelerated,
    assert_same,
    make_batch,
    tier,
)
from torch.utils.checkpoint import checkpoint

import graphormer_fast as gf
from helpers import assert_close

pytestmark = pytest.mark.filterwarnings("error:.*gf.explain")
each_tier = pytest.mark.parametrize("level", [1, 2, 3])


@functools.cache
def _pair(level):
    options = [(), (Cosine, Modern, Distances), (Torchs, WithBatchNorm)][level - 1]
    original = Fork(*options)
    # Under autocast, the layers then get rounded states.
    original.atoms = torch.nn.Sequential(original.atoms, torch.nn.Linear(WIDTH, WIDTH))
    return accelerated(original), original


def pair(level):
    return map(copy.deepcopy, _pair(level))


@each_tier
def test_pickles_and_restores(level):
    fast, original = pair(level)
    assert list(fast.state_dict()) == list(original.state_dict())
    loaded = pickle.loads(pickle.dumps(fast))
    assert tier(loaded) == level and "tier" not in gf.explain(original)
    assert_same(loaded, original, EXAMPLE)
    gf.restore(loaded)
    assert list(map(type, loaded.modules())) == list(map(type, original.modules()))
    assert torch.equal(loaded(EXAMPLE), original(EXAMPLE))


@each_tier
def test_autocast_and_inference_mode(level):
    fast, original = pair(level)
    with torch.autocast("cpu", torch.bfloat16):
        found, rounded = fast(EXAMPLE), original(EXAMPLE)
    found.sum().backward()
    assert found.dtype == rounded.dtype
    assert_close(found, original(EXAMPLE), 8 * torch.finfo(torch.bfloat16).eps)
    fast, original = (model.eval() for model in pair(level))
    with torch.inference_mode():
        batch = make_batch(4, 11)
        assert_close(fast(batch), original(batch))
    assert_same(fast, original, make_batch(4, 11))


@pytest.mark.parametrize("options", [(Separate,), (Cosine, Modern)])
def test_a_loss_on_forces(options):
    def forces(model, batch):
        pos = batch["pos"].clone().requires_grad_()
        energy = model(batch | {"pos": pos}).square().sum()
        return torch.autograd.grad(energy, pos, create_graph=True)[0]

    original = Fork(*options, bias=Distances)
    assert_same(accelerated(original), original, make_batch(4, 11, 2), forces)


def test_torch_func_runs_the_hosts_code():
    fast, original = pair(2)
    with pytest.warns(UserWarning, match="torch.func"):
        found, expected = (
            torch.func.grad(lambda pos, m=m: m(EXAMPLE | {"pos": pos}).sum())(EXAMPLE["pos"])
            for m in (fast, original)
        )
    assert_close(found, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_repeat_their_dropout(reentrant):
    class Checkpointed(Fork):
        def run_layer(self, layer, x, given):
            def run(x, bias):
                return layer(x, bias=bias, pad=given["pad"])

            return checkpoint(run, x, given["bias"], use_reentrant=reentrant)

    original = Checkpointed()
    plain = Fork()
    plain.load_state_dict(original.state_dict())
    for layer in (*original.layers, *plain.layers):
        layer.drop.p = layer.attention.drop.p = 0.3
    assert_same(accelerated(original), accelerated(plain), EXAMPLE)


@pytest.mark.parametrize("options", [(Separate,), (Sdpa, Modern)])
def test_dropout_has_the_hosts_spread(options):
    original = Fork(*options)
    for layer in original.layers:
        layer.drop.p, layer.attention.drop.p = 0.1, 0.5
    batch = {name: x[1:3].repeat_interleave(400, 0) for name, x in EXAMPLE.items()}
    found, expected = (m(batch).view(2, 400, 3).std(1) for m in (accelerated(original), original))
    assert_close(found, expected, 0.12)


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    fast, original = pair(1)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        first = torch.nn.parallel.DistributedDataParallel(fast)
        second = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(original))
        gf.accelerate(second, lambda: second(EXAMPLE))
        for model in (first, second) * 2:
            assert_same(model, original, EXAMPLE)
        assert tier(first) == tier(second) == 1
    finally:
        torch.distributed.destroy_process_group()


def test_compile():
    fast, original = pair(1)
    assert_same(torch.compile(fast, backend="eager"), original, EXAMPLE)


@pytest.mark.parametrize("strict", [False, True])
def test_export_sees_the_hosts_operators(strict):
    fast, original = (model.eval() for model in pair(1))
    exported = torch.export.export(fast, (EXAMPLE,), strict=strict)
    other = make_batch(2, 9, 9, 4, 1, seed=1)
    assert_close(exported.module()(other), original(other))
    assert "graphormer_fast" not in str([node.target for node in exported.graph.nodes])
