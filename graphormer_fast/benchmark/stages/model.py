"""The whole model: inference, and a training step with dropout and AdamW."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import graphormer_fast as gf

from ... import reference
from ...compat.hf import GraphormerDataCollator
from .. import cuda_graphs
from ..case import OURS, OURS_REPLAYED, Builders, Case, Contender, Settings, Unavailable, in_turn
from ..peers import runtimes
from ..peers import transformers as transformers_peer
from ..workloads import Graph, Workload
from .model_layers import LayerPeers
from .model_task import Collate, ModelTask

PEERS = (
    "unfrozen",
    "accelerated",
    "onnxruntime",
    "openvino",
    "sdpa",
    "sdpa-buckets",
    "compiled",
    "reference",
    "transformers",
    "matmuls",
    OURS_REPLAYED,
    "sdpa-cuda-graph",
    "compiled-cuda-graph",
)
_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.int8: "int8"}


def _refuse_pair_bias(task: ModelTask) -> None:
    if task.settings.pair_bias:
        raise Unavailable("left out with --pair-bias")


def _module(task: ModelTask) -> Contender:
    return task.whole(task.copy(), task.collate, peer=False)


def _frozen(task: ModelTask) -> Contender:
    precision = _PRECISIONS[task.settings.dtype]
    frozen = gf.freeze(task.model, precision)
    return task.whole(frozen, task.collate, note=f"gf.freeze, {precision}", peer=False)


def _replayed(task: ModelTask) -> Contender:
    """One CUDA graph for each capacity of a ladder. A batch is copied into its graph's inputs."""
    _refuse_pair_bias(task)
    model, device, batches = task.copy(), task.device, task.workload.batches
    load = functools.partial(task.collate, capacity=task.workload.ladder(task.config))
    inputs = {batch.capacity: batch.to(device) for batch in map(load, batches)}

    checked = inputs[load(batches[0]).capacity]
    with torch.no_grad(), task.autocast():
        logits = cuda_graphs.capture(functools.partial(model, checked), device)
        checked.copy_(task.collate(task.sample, capacity=checked.capacity))
        error = task.error(logits())
    step, replays = task.stepper(model), {}
    for capacity, static in inputs.items():
        forwards = [functools.partial(model, static)]
        replays[capacity] = cuda_graphs.capture(functools.partial(step, forwards), device)

    def replay(graphs: list[Graph], loaded: gf.GraphBatch | None) -> None:
        batch = load(graphs) if loaded is None else loaded
        inputs[batch.capacity].copy_(batch)
        replays[batch.capacity]()

    def call(graphs: list[Graph]) -> Callable[[], Any]:
        loaded = None if task.settings.with_collation else load(graphs).to(device)
        return functools.partial(replay, graphs, loaded)

    note = f"{len(inputs)} of a ladder's capacities, with the copy into them"
    return Contender(in_turn(map(call, batches)), error, note, peer=False, replayed=True)


def _reference(task: ModelTask) -> Contender:
    _refuse_pair_bias(task)
    task.require_padded_memory(5 * task.config.multi_hop_max_dist)
    model = reference.DenseGraphormer(task.config, task.model.state_dict()).to(task.device).eval()
    collate = functools.partial(reference.dense_batch, config=task.config)
    return task.whole(model, collate, note="plain PyTorch, padded")


def _transformers(task: ModelTask, accelerated: bool = False) -> Contender:
    _refuse_pair_bias(task)
    config, settings, hops = task.config, task.settings, task.config.multi_hop_max_dist
    model, note = transformers_peer.model(config, task.model.state_dict()), ""
    # Capping the hop axis is the peer's best case. `sizes` spares a GPU the synchronizations.
    sizes = accelerated and settings.gpu_rows
    collate: Collate = GraphormerDataCollator(
        config.spatial_pos_max, True, multi_hop_max_dist=hops, sizes=sizes
    )
    if accelerated:
        gf.accelerate(model, backend=settings.backend)
        note = "transformers after gf.accelerate" + (", with sizes=True" if sizes else "")
    else:
        task.require_padded_memory(5 * hops)
        if settings.with_collation:
            limit = config.spatial_pos_max
            collate = functools.partial(transformers_peer.collate, spatial_pos_max=limit)
    model.to(task.device).eval()
    return task.whole(model, collate, lambda x: model(**x).logits, note=note, peer=not accelerated)


def _matmuls(task: ModelTask) -> Contender:
    """The layers' linear maps on the real tokens, and nothing else."""
    layers = task.copy().encoder.graph_encoder.layers
    modules = [module for module in layers.modules() if isinstance(module, nn.Linear)]
    widths = {module.in_features for module in modules}
    inputs = [
        {width: torch.randn(sum(sizes), width, device=task.device) for width in widths}
        for sizes in task.workload.sizes()
    ]

    @torch.inference_mode()
    def run() -> None:
        for x in inputs:
            for module in modules:
                module(x[module.in_features])

    return Contender(run, None, "the linear maps alone, in torch", peer=False)


def _builders(task: ModelTask) -> Builders:
    """The contenders that there are for the task's device, dtype and pass."""
    dtype, on_gpu, layers = task.settings.dtype, task.settings.gpu_rows, LayerPeers(task)
    in_torch = dtype != torch.int8
    deployed = task.device.type == "cpu" and not on_gpu and not task.training
    freezes = deployed and dtype in _PRECISIONS
    fused = functools.partial(runtimes.onnxruntime, fused=True)
    listed: dict[str, tuple[bool, Callable[[], Contender]]] = {
        OURS: (True, lambda: _frozen(task) if freezes else _module(task)),
        "unfrozen": (freezes and in_torch, lambda: _module(task)),
        "accelerated": (in_torch, lambda: _transformers(task, accelerated=True)),
        "onnxruntime": (deployed, lambda: layers.runtime(runtimes.onnxruntime, fused)),
        "openvino": (deployed, lambda: layers.runtime(runtimes.openvino)),
        "sdpa": (in_torch, layers.sdpa),
        "sdpa-buckets": (in_torch, layers.best_buckets),
        "compiled": (in_torch, lambda: layers.sdpa(compiled=True)),
        "reference": (in_torch, lambda: _reference(task)),
        "transformers": (in_torch, lambda: _transformers(task)),
        "matmuls": (dtype == torch.float32 and not task.training, lambda: _matmuls(task)),
        OURS_REPLAYED: (on_gpu, lambda: _replayed(task)),
    }
    rows = {name: build for name, (applies, build) in listed.items() if applies}
    captured = {name: rows[name] for name in ("sdpa", "compiled") if on_gpu}
    return rows | cuda_graphs.replayed_rows(captured, task.device)


def case(workload: Workload, settings: Settings, training: bool) -> Case:
    torch.compiler.reset()
    width, layers = settings.config.embedding_dim, settings.config.num_hidden_layers
    per_token = 4 * width * (2 * width + settings.config.ffn_embedding_dim)
    forward = layers * (workload.tokens() * per_token + 4 * workload.pairs() * width)
    work, flops = ("training", 3 * forward) if training else ("inference", forward)
    rows = _builders(ModelTask(workload, settings, training))
    return Case("model", work, workload, f"{layers} layers of {width}", flops, rows, training)
