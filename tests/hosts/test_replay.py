"""A host's step under a capacity can be recorded once and replayed, as a CUDA graph does."""

import copy
import gc
import weakref

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.compat import fairseq, hf
from graphormer_fast.hosts.packing import all_tokens
from graphormer_fast.hosts.scope import Scope
from helpers import (
    as_fairseq_encoder,
    assert_gradients_close,
    random_graphs,
    tiny_model,
    transformers_peer,
)

from ..kernels.test_capacity_replay import DEVICE, Recording

# The two batches differ in their largest graph, their diameter and their relations.
GRAPHS = random_graphs(2, 3, 9, 6)


def transformers(host, capacity):
    collator = hf.GraphormerDataCollator(3, True, multi_hop_max_dist=2, capacity=capacity)
    return host, collator, lambda model, batch: model(**batch).logits


def reference(host, capacity):
    def collate(graphs):
        return fairseq.collator(graphs, 512, 2, 3, on_the_fly_processing=True, capacity=capacity)

    return as_fairseq_encoder(host), collate, lambda model, batch: model(batch)[1]


@pytest.mark.filterwarnings("error:.*gf.explain")
@pytest.mark.parametrize("kind, training", [(transformers, True), (reference, False)])
def test_a_replay_gives_the_refilled_batchs_result(monkeypatch, kind, training):
    ours = tiny_model(num_attention_heads=2, multi_hop_max_dist=2)
    host = transformers_peer().model(ours.config, ours.state_dict()).to(DEVICE).train(training)
    original, collate, call = kind(host, gf.Capacity.fit(GRAPHS, ours.config, 2))
    fast = gf.accelerate(copy.deepcopy(original), backend="triton")
    static, other = (
        {name: x if x is None else x.to(DEVICE) for name, x in collate(graphs).items()}
        for graphs in (GRAPHS[:2], GRAPHS[2:])
    )

    @torch.set_grad_enabled(training)
    def step(model, batch):
        out, weights = call(model, batch), dict(model.named_parameters())
        if not training:
            return {"out": out}
        found = torch.autograd.grad(out.square().sum(), list(weights.values()), allow_unused=True)
        return dict(zip(weights, found, strict=True)) | {"out": out}

    expected = step(original, other)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # or C++ would number the pairs
    monkeypatch.setattr(Scope, "close", lambda _: None)  # a recording keeps every tensor alive
    step(fast, static)
    first = Recording(monkeypatch, lambda: step(fast, static))
    assert first.signature() == Recording(monkeypatch, lambda: step(fast, other)).signature()
    assert any(type(name) is tuple for name, *_ in first.calls), "no Triton kernel ran"
    for name, x in other.items():
        if torch.is_tensor(x):
            static[name].copy_(x)
    assert_gradients_close(first.replay(), expected)


def test_the_layout_that_a_cuda_graph_reads_outlives_the_cache(monkeypatch):
    device = torch.device("cpu")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        captured = weakref.ref(all_tokens(5, 101, device).layout.tiles)
    eager = weakref.ref(all_tokens(5, 102, device).layout.tiles)
    for length in range(2, 40):
        all_tokens(1, length, device)
    gc.collect()
    assert captured() is not None and eager() is None
