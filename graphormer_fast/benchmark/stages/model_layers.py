"""The model stage's peers that run the layers alone: SDPA, ONNX Runtime and OpenVINO.

Their padded states and dense bias are built beforehand, and their backward pass stops there.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...batch import GraphBatch
from ..case import Contender, Unavailable, in_turn
from ..peers import runtimes
from ..peers.compiled import for_each_shape
from ..peers.padding import BUCKET_COUNTS, buckets, unpad
from ..peers.sdpa import SdpaLayers
from ..timing import fastest
from .model_task import ModelTask

# A peer's settings are chosen in trials on this many layers, and on the first batch.
_TRIAL_DEPTH = 2


def _note(count: int) -> str:
    return "layers alone" + (f", {count} buckets" if count > 1 else "")


class LayerPeers:
    def __init__(self, task: ModelTask) -> None:
        self.task = task
        self.bucket_counts = [n for n in BUCKET_COUNTS if n <= len(task.workload.batches[0])]

    @functools.cached_property
    def _embedded(self) -> list[tuple[GraphBatch, Tensor, Tensor, Tensor | None]]:
        """For each batch: itself, the first layer's input, the bias table and the `pair_bias`."""
        task, embedded = self.task, []
        encoder = task.model.encoder.graph_encoder
        assert encoder.emb_layer_norm is not None  # as in every preset
        for graphs in task.workload.batches:
            batch = task.collate(graphs)
            with torch.no_grad():
                x = encoder.emb_layer_norm(encoder.graph_node_feature(batch))
                embedded.append((batch, x, encoder.graph_attn_bias(batch), task.pair_bias(graphs)))
        return embedded

    def padded(
        self, count: int, trial: bool, bias_dtype: torch.dtype = torch.float32
    ) -> tuple[SdpaLayers, list[runtimes.Inputs]]:
        """A copy of the layers, and each batch's inputs in `count` buckets."""
        task, device, inputs = self.task, self.task.device, []
        task.require_padded_memory(len(task.workload.batches))
        for batch, x, table, extra in self._embedded[: 1 if trial else None]:
            x, table = x.to(device), table.to(device, bias_dtype)
            extra = None if extra is None else extra.to(device, bias_dtype)
            with torch.inference_mode(not task.training):  # like the later layers' inputs
                inputs.append([(b.tokens(x), b.bias(table, extra)) for b in buckets(batch, count)])
        layers = SdpaLayers(task.model, task.settings.gpu_rows, _TRIAL_DEPTH if trial else None)
        return layers.to(device).eval(), inputs

    @torch.no_grad()
    def _error(self, states: Sequence[Any], count: int) -> float:
        """The error of the logits that follow from the last states of the first batch's buckets."""
        batch, model = self._embedded[0][0], self.task.model
        x = unpad(buckets(batch, count), [torch.as_tensor(x).float().cpu() for x in states])
        return self.task.error(model.head(x[batch.vnode_tokens]))

    def sdpa(self, count: int = 1, trial: bool = False, compiled: bool = False) -> Contender:
        task, dtype = self.task, self.task.settings.dtype
        # Autocast would cast the bias again in every layer, and the weights in every call.
        layers, batches = self.padded(count, trial, dtype)
        for module in layers.modules():
            if isinstance(module, nn.Linear) and not task.training:
                module.to(dtype)
        for layer in layers.layers if compiled else ():  # all layers then share one compilation
            layer.forward = for_each_shape(layer.forward, len(batches))
        with torch.inference_mode(), task.autocast():
            error = None if trial else self._error([layers(*x) for x in batches[0]], count)
        step, calls = task.stepper(layers), []
        for batch in batches:
            leaves = [x.requires_grad_() for bucket in batch for x in bucket if task.training]
            forwards = [functools.partial(layers, *bucket) for bucket in batch]
            calls.append(functools.partial(step, forwards, leaves))
        return Contender(in_turn(calls), error, _note(count))

    def best_buckets(self) -> Contender:
        workload, device = self.task.workload, self.task.device
        if workload.padded_pairs() == workload.pairs():
            raise Unavailable("the same as sdpa, since no graph is padded")
        return self.sdpa(fastest(self.bucket_counts, lambda n: self.sdpa(n, True).run, device))

    def runtime(self, *variants: Callable[..., runtimes.Session]) -> Contender:
        """Chooses the bucket count, then the variant, then the thread count."""
        device, dtype, most = self.task.device, self.task.settings.dtype, torch.get_num_threads()

        def trial(count: int, variant: Any = variants[0], threads: int = most) -> Any:
            return variant(*self.padded(count, True), dtype, threads).calls[0]

        count = fastest([1, *self.bucket_counts], trial, device)
        variant = fastest(variants, functools.partial(trial, count), device)
        teams = [most, 1] if count == 1 < most else [most]  # one is faster for very little work
        threads = fastest(teams, functools.partial(trial, count, variant), device)
        calls, note = variant(*self.padded(count, False), dtype, threads)
        note = f"{_note(count)}, {note}" + (", 1 thread" if threads < most else "")
        return Contender(in_turn(calls), self._error(calls[0](), count), note, own_threads=True)
