"""Fused layers on the CPU: one C++ call per layer and pass, in fp32 apart from bf16 matmuls."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import C
from ...layout import PairLayout
from ..arrays import array, empty
from ..chooser import autocast_dtype
from ..linear import linear_is_faster
from ..op import Op
from . import steps
from .definition import LayerGroup, reference, run_fused
from .grouping import AlikeLayers, Form
from .recycling import recycled_empty

ACTIVATIONS = ("gelu", "relu")

# With the tokens rounded up to a multiple of this, each layer's saved floats fill whole cache
# lines.
_TOKEN_STEP = 8


def _shapes(i: LayerGroup, save: bool, recycles: bool = False) -> list[Tensor]:
    """The result, the states between the layers, and what csrc/layer/encoder_layer.h saves."""
    (tokens, width), layers = i.x.shape, i.by_layer(i.parameters)
    out = empty(i.x, tokens if i.rows is None else i.rows.shape[0], width)
    if not save:
        return [out]
    floats = 6 * width + layers[0].fc1_weight.shape[0] + 2 * i.settings.heads + 2
    room = (tokens + _TOKEN_STEP - 1) // _TOKEN_STEP * _TOKEN_STEP
    shape = len(layers), room, floats
    saved = recycled_empty(*shape) if recycles else empty(i.x, *shape)
    return [out, empty(i.x, len(layers) - 1, tokens, width), saved]


def _numpy(x: Tensor | None) -> Any:
    """A kernel runs with gradients off, so its tensors need no detaching."""
    return x if x is None else x.contiguous().numpy()


def layer_fields(i: LayerGroup, states: Sequence[Any]) -> list[dict[str, Any]]:
    """Each layer as the dict that the C++ reads. `states` are the inputs of all layers but the
    first."""
    shared = i.settings._asdict() | {
        "format": "bf16" if i.settings.dtype is torch.bfloat16 else "fp32",
        "table": _numpy(i.table),
        "ids": _numpy(i.layout.ids),
        "sizes": _numpy(i.layout.sizes),
        "distinct": i.layout.distinct,
    }
    members = i.by_layer([_numpy(x) for x in i.parameters])
    seeds = [None] * len(members) if i.seeds is None else _numpy(i.seeds)
    layers = [
        shared | parameters._asdict() | {"x": x, "seeds": own}
        for parameters, x, own in zip(members, [_numpy(i.x), *states], seeds, strict=True)
    ]
    layers[-1]["rows"] = _numpy(i.rows)
    return layers


def _forward(i: LayerGroup, save: bool) -> list[Tensor]:
    outputs, threads = _shapes(i, save, recycles=True), torch.get_num_threads()
    count, tokens = len(i.parameters) // i.present.count("1"), i.x.shape[0]
    if save:
        states, saved = list(outputs[1].numpy()), outputs[2].numpy()
    else:
        states = (count * [empty(i.x).numpy() for _ in range(min(count - 1, 2))])[: count - 1]
    results = [*states, outputs[0].numpy()]
    for depth, layer in enumerate(layer_fields(i, states)):
        own = saved[depth, :tokens] if save else None
        C.layer_forward(layer=layer, out=results[depth], saved=own, threads=threads)
    return outputs


def _backward(
    i: LayerGroup, outputs: Sequence[Tensor], grad_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    layers, saved = layer_fields(i, list(outputs[1].numpy())), outputs[2].numpy()[:, : i.x.shape[0]]
    named = {f"parameters.{index}": x for index, x in enumerate(i.parameters)}
    found = {name: empty(x) for name, x in named.items() if name in needs}
    grad_weights = i.by_layer([_numpy(found.get(name)) for name in named])
    grad_tables = [empty(i.table) for _ in layers[:2]] if "table" in needs else []
    grad_states = [empty(i.x) for _ in layers[:2]]
    grad_next, threads = array(grad_out), torch.get_num_threads()
    for depth in reversed(range(len(layers))):
        gradients = grad_weights[depth]._asdict() | {"x": grad_states[depth % 2].numpy()}
        is_first = depth == len(layers) - 1
        gradients["table"] = grad_tables[not is_first].numpy() if grad_tables else None
        C.layer_backward(
            layer=layers[depth],
            saved=saved[depth],
            grad_out=grad_next,
            gradients=gradients,
            threads=threads,
        )
        grad_next = gradients["x"]
        if grad_tables and not is_first:
            grad_tables[0] += grad_tables[1]
    return found | {"x": grad_states[0]} | ({"table": grad_tables[0]} if grad_tables else {})


CPU_LAYERS = Op("cpu_layers", LayerGroup, reference=reference, shapes=_shapes)
CPU_LAYERS.register("cpu", _forward, _backward)


@torch.compiler.assume_constant_result
def _fp32_beats(dtype: torch.dtype, inputs: int, outputs: int) -> bool:
    """Whether the C++ layer in fp32 beats torch's matmuls in autocast's dtype. On x86, those are
    slower than fp32 without dedicated instructions, and in a narrow layer the casts cost too much.
    """
    if C.linear_is_narrow(inputs, outputs):
        return C.linear_is_faster(inputs, outputs)
    native = dtype is torch.bfloat16 and C.has_dot_instruction("bf16")
    return C.active_isa().startswith("avx") and not native


@torch.compiler.assume_constant_result
def _is_narrow(inputs: int, outputs: int) -> bool:
    return C.linear_is_narrow(inputs, outputs)


def _widths(form: Any) -> tuple[int, int]:
    """The inputs and outputs of fc1, as constants also for the compiler."""
    return operator.index(form.width), operator.index(form.hidden)


def _matmul_dtype(form: Any) -> torch.dtype:
    wanted = autocast_dtype("cpu") is torch.bfloat16
    return torch.bfloat16 if wanted and linear_is_faster(*_widths(form), "bf16") else torch.float32


def obstacle(form: Form, x: Tensor, table: Tensor) -> str:
    """Says why the C++ layer cannot take these inputs or would be slower, or returns ""."""
    if not x.dtype is table.dtype is form.options.dtype is torch.float32:
        return "the C++ layer takes only fp32"
    width, hidden = _widths(form)
    if x.shape[0] == 0 or width % C.PANEL or hidden % C.PANEL:
        return f"the C++ layer needs tokens, and widths that are multiples of {C.PANEL}"
    if half := autocast_dtype("cpu"):
        wins = _matmul_dtype(form) is torch.bfloat16 or _fp32_beats(half, width, hidden)
        return "" if wins else f"torch's {half} matmuls are faster"
    if linear_is_faster(width, hidden):
        return ""
    return f"torch's own matmul is as fast for {width} x {hidden}"


def describe_precision(form: Form) -> str:
    """Says what the C++ layer makes of autocast, or returns "" without autocast."""
    if not autocast_dtype("cpu"):
        return ""
    name = "bf16" if _matmul_dtype(form) is torch.bfloat16 else "fp32"
    return f"matmuls in {name}, all else in fp32"


def run(
    group: AlikeLayers,
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None,
    seeds: Tensor | None,
) -> Tensor:
    """Runs a group of `stack.run_layers` in C++."""
    fits = rows is None or (
        rows.dtype is torch.int64 and rows.dim() == 1 and 0 < rows.shape[0] <= x.shape[0]
    )
    # A group keeps all its states until all its gradients are done, so wide layers are not grouped.
    dtype, alone = _matmul_dtype(group.form), not _is_narrow(*_widths(group.form))
    early = rows if fits else None
    x = run_fused(CPU_LAYERS, "cpu", group, dtype, alone, x, table, layout, early, seeds)
    return x if fits else steps.select(x, rows)
