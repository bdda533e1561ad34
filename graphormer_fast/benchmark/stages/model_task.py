"""What all of the model stage's contenders share: weights, expected logits and the step."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

import graphormer_fast as gf

from ... import reference
from ...reference.compare import relative_error
from .. import memory
from ..case import Contender, Settings, in_turn
from ..workloads import Graph, Workload

_CHECKED_GRAPHS = 8
# Above this many nodes, the dense reference takes too much memory and time.
_MOST_DENSE_NODES = 256

Collate = Callable[[list[Graph]], Any]


class ModelTask:
    """One pass over one workload: inference, or a training step with dropout and AdamW."""

    def __init__(self, workload: Workload, settings: Settings, training: bool) -> None:
        self.workload, self.settings, self.training = workload, settings, training
        self.device = settings.device
        # transformers' dialect, so that every contender computes the same thing. The head is wide
        # so that a single graph's logits have a norm to compare against.
        self.config = dataclasses.replace(
            settings.config,
            dialect="hf",
            num_classes=8,
            attention_dropout=settings.dropout,
            activation_dropout=settings.dropout,
        )
        torch.manual_seed(0)
        self.model = gf.Graphormer(self.config).eval()
        for table in self.model.encoder.graph_encoder.graph_attn_bias.parameters():
            nn.init.normal_(table[table.shape[0] > 1 :], std=0.5)  # small biases would hide a fault
        self.sample = workload.batches[0][:_CHECKED_GRAPHS]
        self.collate = functools.partial(gf.collate, config=self.config)

    def copy(self) -> gf.Graphormer:
        model = copy.deepcopy(self.model).to(self.device)
        model.backend = self.settings.backend
        return model

    def pair_bias(self, graphs: list[Graph]) -> Tensor | None:
        """[pairs, heads]. A graph's part is the same in the sample as in the first batch."""
        if not self.settings.pair_bias:
            return None
        generator, heads = torch.Generator().manual_seed(0), self.config.num_attention_heads
        sizes = [((graph["num_nodes"] + 1) ** 2, heads) for graph in graphs]
        return torch.cat([torch.randn(size, generator=generator) for size in sizes])

    @functools.cached_property
    def expected(self) -> Tensor:
        """The sample's logits, from plain PyTorch in fp32 on the CPU."""
        with torch.no_grad():
            if self.settings.pair_bias or self.workload.largest() > _MOST_DENSE_NODES:
                plain = copy.deepcopy(self.model)
                plain.backend = "reference"
                return plain(self.collate(self.sample), pair_bias=self.pair_bias(self.sample))
            dense = reference.DenseGraphormer(self.config, self.model.state_dict()).eval()
            return dense(reference.dense_batch(self.sample, self.config))

    def error(self, logits: Tensor) -> float:
        """The relative error of logits whose first rows are the sample's."""
        return relative_error(logits[: len(self.sample)], self.expected)

    def autocast(self) -> AbstractContextManager[Any]:
        """A CUDA graph must not read autocast's cached weights, which are freed after the step."""
        dtype, cached = self.settings.dtype, not self.settings.gpu_rows
        if dtype.itemsize != 2:
            return nullcontext()
        return torch.autocast(self.device.type, dtype, cache_enabled=cached)

    def stepper(self, model: nn.Module) -> Callable[..., Any]:
        """Returns `step(forwards, leaves)`, which does one batch's work.

        Each of `forwards` computes a part of the batch. `leaves` are inputs that get gradients.
        """

        def infer(forwards: Sequence[Callable[[], Tensor]], leaves: Any = ()) -> Any:
            with torch.inference_mode(), self.autocast():
                return [forward() for forward in forwards]

        if not self.training:
            return infer
        weights, on_gpu = model.train().parameters(), self.device.type == "cuda"
        optimizer = torch.optim.AdamW(weights, 1e-5, fused=True, capturable=on_gpu)

        def train(forwards: Sequence[Callable[[], Tensor]], leaves: Sequence[Tensor] = ()) -> None:
            for forward in forwards:
                with self.autocast():
                    out = forward()
                out.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            for leaf in leaves:
                leaf.grad = None

        return train

    def load(self, collate: Collate, graphs: list[Graph]) -> Any:
        batch = collate(graphs)
        if isinstance(batch, dict):
            return {name: x.to(self.device) for name, x in batch.items() if name != "labels"}
        return batch if batch.device == self.device else batch.to(self.device)

    def whole(self, model: Any, collate: Collate, forward: Any = None, **facts: Any) -> Contender:
        """A contender that goes from its own kind of batch to the logits."""
        forward, load = forward or model, functools.partial(self.load, collate)

        def options(graphs: list[Graph]) -> dict[str, Tensor]:
            if (bias := self.pair_bias(graphs)) is None:
                return {}
            return {"pair_bias": bias.to(self.device).requires_grad_(self.training)}

        with torch.no_grad(), self.autocast():
            logits = forward(load(self.sample), **options(self.sample))
        step = self.stepper(model)

        def call(graphs: list[Graph]) -> Callable[[], Any]:
            batch, extra = None if self.settings.with_collation else load(graphs), options(graphs)
            forwards = [lambda: forward(load(graphs) if batch is None else batch, **extra)]
            return functools.partial(step, forwards, list(extra.values()))

        return Contender(in_turn(map(call, self.workload.batches)), self.error(logits), **facts)

    def require_padded_memory(self, copies: int) -> None:
        """Checks for room for `copies` of the dense bias, beside those that the layers need."""
        pairs = max(len(sizes) * max(sizes) ** 2 for sizes in self.workload.sizes())
        copies += 3 * (self.config.num_hidden_layers if self.training else 1)
        memory.require(4 * pairs * self.config.num_attention_heads * copies, self.device)
