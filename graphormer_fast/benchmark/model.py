"""The whole model: inference, and a training step with dropout and AdamW.

The SDPA model and the runtimes run the layers alone: their padded states and dense bias are built
beforehand, and their backward pass stops there.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

import graphormer_fast as gf

from .. import reference
from ..batch import GraphBatch
from ..compat.hf import GraphormerDataCollator
from ..data.collation import collate
from ..model import Graphormer
from . import memory, replay, runtimes
from .case import OURS, Case, Contender, Settings, Unavailable, in_turn, relative_error
from .padding import BUCKET_COUNTS, aligned_head_dim, buckets, unpad
from .peers import transformers as transformers_peer
from .sdpa_layers import SdpaLayers
from .timing import fastest
from .workloads import Graph, Workload

PEERS = (
    "unfrozen",
    "cuda-graph",
    "accelerated",
    "onnxruntime",
    "openvino",
    "sdpa",
    "sdpa-buckets",
    "sdpa-cuda-graph",
    "reference",
    "transformers",
    "matmuls",
)
_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.int8: "int8"}
_CHECKED_GRAPHS = 8
# A peer's settings are chosen on so many layers, and on the first batch.
_TRIAL_DEPTH = 2

Collate = Callable[[list[Graph]], Any]


class _Work:
    def __init__(self, workload: Workload, settings: Settings, training: bool) -> None:
        self.workload, self.settings, self.training = workload, settings, training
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
        self.model = Graphormer(self.config).eval()
        for table in self.model.encoder.graph_encoder.graph_attn_bias.parameters():
            nn.init.normal_(table[table.shape[0] > 1 :], std=0.5)  # small biases would hide a fault
        self.sample = workload.batches[0][:_CHECKED_GRAPHS]
        self.collate = functools.partial(collate, config=self.config)

    def _pair_bias(self, graphs: list[Graph]) -> Tensor | None:
        """[pairs, heads]. A graph's part is the same in the sample as in the first batch."""
        if not self.settings.pair_bias:
            return None
        generator, heads = torch.Generator().manual_seed(0), self.config.num_attention_heads
        sizes = [((graph["num_nodes"] + 1) ** 2, heads) for graph in graphs]
        return torch.cat([torch.randn(size, generator=generator) for size in sizes])

    @functools.cached_property
    def expected(self) -> Tensor:
        with torch.no_grad():
            # The dense model takes no bias of the user's, and its memory and time run away.
            if self.settings.pair_bias or self.workload.largest() > 512:
                plain = copy.deepcopy(self.model)
                plain.backend = "reference"
                return plain(self.collate(self.sample), **self._options(self.sample, "cpu"))
            dense = reference.DenseGraphormer(self.config, self.model.state_dict()).eval()
            return dense(reference.dense_batch(self.sample, self.config))

    def _options(self, graphs: list[Graph], device: Any) -> dict[str, Tensor]:
        bias = self._pair_bias(graphs)
        return {} if bias is None else {"pair_bias": bias.to(device).requires_grad_(self.training)}

    def _autocast(self) -> AbstractContextManager[Any]:
        device, dtype = self.settings.device, self.settings.dtype
        return torch.autocast(device.type, dtype) if dtype.itemsize == 2 else nullcontext()

    def _stepper(self, model: nn.Module, capturable: bool = False) -> Callable[..., Any]:
        """step(forwards, leaves): one batch, whose `leaves` need gradients beside the weights."""
        if not self.training:

            def infer(forwards: Sequence[Callable[[], Tensor]], leaves: Any = ()) -> Any:
                with torch.inference_mode(), self._autocast():
                    return [forward() for forward in forwards]

            return infer
        model.train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=capturable)

        def train(forwards: Sequence[Callable[[], Tensor]], leaves: Sequence[Tensor] = ()) -> None:
            for forward in forwards:
                with self._autocast():
                    out = forward()
                out.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            for leaf in leaves:
                leaf.grad = None

        return train

    def _whole(self, model: Any, collator: Collate, forward: Any = None, **facts: Any) -> Contender:
        """A contender that goes from its own kind of batch to the logits."""
        device, forward = self.settings.device, forward or model

        def load(graphs: list[Graph]) -> Any:
            batch = collator(graphs)
            if isinstance(batch, dict):
                return {name: x.to(device) for name, x in batch.items() if name != "labels"}
            return batch if batch.device == device else batch.to(device)

        with torch.no_grad(), self._autocast():
            logits = forward(load(self.sample), **self._options(self.sample, device))
        error = relative_error([logits.cpu()], [self.expected])
        step = self._stepper(model)

        def call(graphs: list[Graph]) -> Callable[[], Any]:
            batch = None if self.settings.with_collation else load(graphs)
            options = self._options(graphs, device)
            forwards = [lambda: forward(load(graphs) if batch is None else batch, **options)]
            return functools.partial(step, forwards, list(options.values()))

        return Contender(in_turn(map(call, self.workload.batches)), error, **facts)

    def _copy(self) -> Graphormer:
        return copy.deepcopy(self.model).to(self.settings.device)

    @property
    def freezes(self) -> bool:
        settings = self.settings
        return settings.device.type == "cpu" and settings.dtype in _PRECISIONS and not self.training

    def module(self) -> Contender:
        return self._whole(self._copy(), self.collate, peer=False)

    def frozen(self) -> Contender:
        precision = _PRECISIONS[self.settings.dtype]
        frozen = gf.freeze(self.model, precision)
        return self._whole(frozen, self.collate, note=f"gf.freeze, {precision}", peer=False)

    def replayed(self) -> Contender:
        """One graph for all batches, each of which is copied into its inputs."""
        device, model, batches = self.settings.device, self._copy(), self.workload.batches
        self._refuse_pair_bias()
        graphs = [graph for batch in batches for graph in batch]
        capacity = gf.Capacity.fit(graphs, self.config, len(batches[0]))
        load = functools.partial(self.collate, capacity=capacity)
        static = load(batches[-1]).to(device)
        forwards = [lambda: model(static)]
        with torch.no_grad(), self._autocast():
            check = replay.captured(forwards[0])
        static.copy_(load(self.sample))
        error = relative_error([check()[: len(self.sample)].cpu()], [self.expected])
        step = replay.captured(functools.partial(self._stepper(model, True), forwards))

        def call(graphs: list[Graph]) -> Callable[[], Any]:
            batch = None if self.settings.with_collation else load(graphs).to(device)
            return lambda: (static.copy_(load(graphs) if batch is None else batch), step())

        note = "with a capacity, and the copy into it"
        return Contender(in_turn(map(call, batches)), error, note, peer=False)

    def _refuse_pair_bias(self) -> None:
        if self.settings.pair_bias:
            raise Unavailable("left out with --pair-bias")

    def _require_padded_memory(self, copies: int) -> None:
        """`copies` of the dense bias, beside those that the layers need."""
        config = self.config
        pairs = max(len(sizes) * max(sizes) ** 2 for sizes in self.workload.sizes())
        copies += 3 * (config.num_hidden_layers if self.training else 1)
        memory.require(4 * pairs * config.num_attention_heads * copies, self.settings.device)

    def reference(self) -> Contender:
        self._refuse_pair_bias()
        self._require_padded_memory(5 * self.config.multi_hop_max_dist)
        model = reference.DenseGraphormer(self.config, self.model.state_dict())
        collator = functools.partial(reference.dense_batch, config=self.config)
        model.to(self.settings.device).eval()
        return self._whole(model, collator, note="plain PyTorch, padded")

    def transformers(self, accelerated: bool = False) -> Contender:
        self._refuse_pair_bias()
        config = self.config
        model = transformers_peer.model(config, self.model.state_dict())
        # With the hop axis capped, which is the peer's best case.
        collator: Collate = GraphormerDataCollator(
            config.spatial_pos_max, True, multi_hop_max_dist=config.multi_hop_max_dist
        )
        if accelerated:
            gf.accelerate(model)
        else:
            self._require_padded_memory(5 * config.multi_hop_max_dist)
            if self.settings.with_collation:
                collator = functools.partial(
                    transformers_peer.collate, spatial_pos_max=config.spatial_pos_max
                )
        model.to(self.settings.device).eval()
        note = "transformers after gf.accelerate" * accelerated
        return self._whole(
            model, collator, lambda batch: model(**batch).logits, note=note, peer=not accelerated
        )

    @functools.cached_property
    def _embedded(self) -> list[tuple[GraphBatch, Tensor, Tensor, Tensor | None]]:
        """Per batch: itself, the first layer's input, the table and the pairs' own bias."""
        encoder, embedded = self.model.encoder.graph_encoder, []
        assert encoder.emb_layer_norm is not None  # as in every preset
        for graphs in self.workload.batches:
            batch = self.collate(graphs)
            with torch.no_grad():
                x = encoder.emb_layer_norm(encoder.graph_node_feature(batch))
                embedded.append((batch, x, encoder.graph_attn_bias(batch), self._pair_bias(graphs)))
        return embedded

    def _padded(
        self, count: int, trial: bool, dtype: torch.dtype = torch.float32
    ) -> tuple[SdpaLayers, list[runtimes.Inputs]]:
        """The layers alone, and their inputs in `count` buckets. `dtype` is the bias's."""
        self._require_padded_memory(len(self.workload.batches))
        device, config, inputs = self.settings.device, self.config, []
        for batch, x, table, extra in self._embedded[: 1 if trial else None]:
            x, table = x.to(device), table.to(device, dtype)
            extra = None if extra is None else extra.to(device, dtype)
            parts = buckets(batch.to(device), count)
            inputs.append([(part.tokens(x), part.bias(table, extra)) for part in parts])
        head_dim = aligned_head_dim(config.embedding_dim // config.num_attention_heads, device)
        layers = SdpaLayers(self.model, head_dim, _TRIAL_DEPTH if trial else None)
        return layers.to(device).eval(), inputs

    @torch.no_grad()
    def _error_of_states(self, states: Sequence[Any], count: int) -> float:
        """Of the logits that follow from the last states of the first batch's buckets."""
        batch = self._embedded[0][0]
        x = unpad(buckets(batch, count), [torch.as_tensor(x).float().cpu() for x in states])
        vnodes = x[batch.vnode_tokens[: len(self.sample)]]
        return relative_error([self.model.classifier(self.model.encoder(vnodes))], [self.expected])

    def sdpa(self, count: int = 1, trial: bool = False, captured: bool = False) -> Contender:
        # Autocast would convert the bias again in every layer, and the weights in every call.
        layers, batches = self._padded(count, trial, self.settings.dtype)
        for module in layers.modules():
            if self.freezes and isinstance(module, nn.Linear):
                module.to(self.settings.dtype)
        with torch.no_grad(), self._autocast():
            states = [] if trial else [layers(*bucket) for bucket in batches[0]]
        error = None if trial else self._error_of_states(states, count)
        step, calls = self._stepper(layers, captured), []
        for batch in batches:
            leaves = [x.requires_grad_(self.training) for bucket in batch for x in bucket]
            forwards = [functools.partial(layers, *bucket) for bucket in batch]
            call = functools.partial(step, forwards, leaves)
            calls.append(replay.captured(call) if captured else call)
        return Contender(in_turn(calls), error, _layers_note(count))

    def _bucket_counts(self) -> list[int]:
        return [count for count in BUCKET_COUNTS if count <= len(self.workload.batches[0])]

    def best_buckets(self) -> Contender:
        if self.workload.padded_pairs() == self.workload.pairs():
            raise Unavailable("the same as sdpa, since no graph is padded")
        counts, device = self._bucket_counts(), self.settings.device
        return self.sdpa(fastest(counts, lambda count: self.sdpa(count, True).run, device))

    def runtime(self, *variants: Callable[..., runtimes.Session]) -> Contender:
        """Its settings are chosen one after the other."""
        device, dtype, most = self.settings.device, self.settings.dtype, torch.get_num_threads()

        def trial(count: int, variant: Any = variants[0], threads: int = most) -> Any:
            return variant(*self._padded(count, True), dtype, threads).calls[0]

        count = fastest([1, *self._bucket_counts()], trial, device)
        variant = fastest(variants, functools.partial(trial, count), device)
        teams = [most, 1] if count == 1 < most else [most]  # one is faster for very little work
        threads = fastest(teams, functools.partial(trial, count, variant), device)
        calls, note = variant(*self._padded(count, False), dtype, threads)
        note = f"{_layers_note(count)}, {note}" + ", 1 thread" * (threads < most)
        error = self._error_of_states(calls[0](), count)
        return Contender(in_turn(calls), error, note, own_threads=True)

    def matmuls(self) -> Contender:
        """The layers' linear maps on the real tokens, and nothing else."""
        layers = self._copy().encoder.graph_encoder.layers
        modules = [module for module in layers.modules() if isinstance(module, nn.Linear)]
        widths = {module.in_features for module in modules}
        inputs = [
            {width: torch.randn(sum(sizes), width, device=self.settings.device) for width in widths}
            for sizes in self.workload.sizes()
        ]

        @torch.inference_mode()
        def run() -> None:
            for x in inputs:
                for module in modules:
                    module(x[module.in_features])

        return Contender(run, None, "the linear maps alone, in torch", peer=False)

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        """Those that there are for this device, dtype and pass."""
        device, dtype = self.settings.device.type, self.settings.dtype
        in_torch, deployed = dtype != torch.int8, device == "cpu" and not self.training
        fused = functools.partial(runtimes.onnxruntime, fused=True)
        listed: dict[str, tuple[bool, Callable[[], Contender]]] = {
            OURS: (True, self.frozen if self.freezes else self.module),
            "unfrozen": (self.freezes and in_torch, self.module),
            "cuda-graph": (device == "cuda", self.replayed),
            "accelerated": (in_torch, lambda: self.transformers(accelerated=True)),
            "onnxruntime": (deployed, lambda: self.runtime(runtimes.onnxruntime, fused)),
            "openvino": (deployed, lambda: self.runtime(runtimes.openvino)),
            "sdpa": (in_torch, self.sdpa),
            "sdpa-buckets": (in_torch, self.best_buckets),
            "sdpa-cuda-graph": (device == "cuda", lambda: self.sdpa(captured=True)),
            "reference": (in_torch, self.reference),
            "transformers": (in_torch, self.transformers),
            "matmuls": (dtype == torch.float32 and not self.training, self.matmuls),
        }
        return {name: build for name, (applies, build) in listed.items() if applies}


def _layers_note(count: int) -> str:
    return "layers alone" + f", {count} buckets" * (count > 1)


def cases(workload: Workload, settings: Settings) -> Iterator[Case]:
    config = settings.config
    width, layers = config.embedding_dim, config.num_hidden_layers
    per_token = 4 * width * (2 * width + config.ffn_embedding_dim)
    flops = layers * (workload.tokens() * per_token + 4 * workload.pairs() * width)
    for training in (False, True) if settings.dtype != torch.int8 else (False,):
        contenders = _Work(workload, settings, training).contenders()
        name, shape = "training" if training else "inference", f"{layers} layers of {width}"
        yield Case(
            "model", name, workload, shape, flops * (3 if training else 1), contenders, training
        )
