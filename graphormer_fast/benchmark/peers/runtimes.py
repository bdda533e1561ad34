"""ONNX Runtime and OpenVINO, running the encoder's layers on a CPU."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import onnx_graph
from .sdpa import SdpaLayers

# A batch's buckets: the states and the bias of each.
Inputs = list[tuple[Tensor, Tensor]]
# Each shape that OpenVINO compiles for holds the weights again. Wide layers gain little from it.
_MOST_COPIED_WEIGHTS = 1 << 26


class Session(NamedTuple):
    calls: list[Callable[[], list[Any]]]
    """One call per batch, which returns its buckets' last states."""
    note: str


def _switch_off_telemetry() -> None:
    """Both runtimes would report to their makers as soon as they are imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


def _calls(batches: list[Inputs], streams: int, bind: Any) -> list[Callable[[], list[Any]]]:
    """One call per batch, which runs its buckets on `streams` threads side by side.

    `bind(place, x, bias)` returns the function that runs one bucket.
    """
    each: Any = ThreadPoolExecutor(streams).map if streams > 1 else map

    def call(buckets: Inputs) -> Callable[[], list[Any]]:
        largest_first = [bind(i, x.numpy(), b.numpy()) for i, (x, b) in enumerate(buckets[::-1])]
        return lambda: list(each(lambda run: run()[0], largest_first))[::-1]

    return list(map(call, batches))


def onnxruntime(
    layers: SdpaLayers, batches: list[Inputs], dtype: torch.dtype, threads: int, fused: bool = False
) -> Session:
    _switch_off_telemetry()
    import onnxruntime as ort

    ort.disable_telemetry_events()
    streams, int8 = min(len(batches[0]), threads), dtype == torch.int8
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads // streams
    options.add_session_config_entry("session.force_spinning_stop", "1")
    graph = onnx_graph.serialized(layers, fused, int8)
    session = ort.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def bind(place: int, x: Any, bias: Any) -> Any:
        return functools.partial(session.run, None, {"x": x, "bias": bias})

    note = ("int8, scaled at run time" if int8 else "fp32") + ", fused attention" * fused
    return Session(_calls(batches, streams, bind), note)


@functools.cache
def _openvino_core() -> Any:
    """It is never freed. Its CPU plugin installs a signal stack in its own memory, and once the
    plugin is unloaded, any signal crashes the process."""
    import openvino as ov

    return ov.Core()


def openvino(
    layers: SdpaLayers, batches: list[Inputs], dtype: torch.dtype, threads: int
) -> Session:
    _switch_off_telemetry()
    import openvino as ov

    streams, int8 = min(len(batches[0]), threads), dtype == torch.int8
    ranges = onnx_graph.calibrate(layers, *batches[0][-1]) if int8 else None
    core = _openvino_core()
    model = core.read_model(onnx_graph.serialized(layers, int8=int8, ranges=ranges))
    options: dict[str, Any] = {"ENABLE_CPU_PINNING": False}  # it would pin the caller's thread
    if not int8:  # around int8 matmuls, its own choice is the fastest
        hints = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
        options["INFERENCE_PRECISION_HINT"] = hints[dtype]
    shapes = {x.shape for buckets in batches for x, _ in buckets}
    fixed = (len(shapes) - 1) * sum(map(Tensor.numel, layers.parameters())) <= _MOST_COPIED_WEIGHTS
    options["NUM_STREAMS"] = 1 if fixed else streams
    options["INFERENCE_NUM_THREADS"] = threads // streams if fixed else threads
    compiled: dict[Any, Any] = {}

    def bind(place: int, x: Any, bias: Any) -> Any:
        key = fixed and (x.shape, place % streams)  # one stream runs one call at a time
        if key not in compiled:
            if fixed:
                model.reshape({"x": list(x.shape), "bias": list(bias.shape)})
            compiled[key] = core.compile_model(model, "CPU", options)
        request = compiled[key].create_infer_request()
        request.set_input_tensors({0: ov.Tensor(x), 1: ov.Tensor(bias)})
        return functools.partial(request.infer, share_outputs=True)

    calls = _calls(batches, streams, bind)
    # Without the instructions for the type that was asked for, it takes f32.
    floats = compiled.popitem()[1].get_property("INFERENCE_PRECISION_HINT").get_type_name()
    note = ("int8, calibrated" if int8 else floats) + ", compiled for each shape" * fixed
    return Session(calls, note)
