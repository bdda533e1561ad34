"""Whole layers on a CPU, each in one C++ call for each pass. All but their products are in fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import C
from ...layout import PairLayout
from ..arrays import array, empty
from ..description import Layer
from ..op import Kernel, Op
from . import fused, steps
from .fused import Run
from .route import cpu_layer_products, is_narrow

# So many tokens' kept floats fill whole cache lines, whatever the layer.
_TOKEN_STEP = 8


def _shapes(i: Run, keep: bool) -> list[Tensor]:
    """The result, the states between the layers, and what csrc/layer/encoder_layer.h keeps."""
    (tokens, width), layers = i.x.shape, i.by_layer(i.parameters)
    out = empty(i.x, tokens if i.rows is None else i.rows.shape[0], width)
    if not keep:
        return [out]
    floats = 6 * width + layers[0].expand.shape[0] + 2 * i.settings.heads + 2
    room = (tokens + _TOKEN_STEP - 1) // _TOKEN_STEP * _TOKEN_STEP
    return [out, empty(i.x, len(layers) - 1, tokens, width), empty(i.x, len(layers), room, floats)]


def _numpy(x: Tensor | None) -> Any:
    """A kernel runs with gradients off, so its tensors need no detaching."""
    return x if x is None else x.contiguous().numpy()


def described(i: Run, states: Sequence[Any]) -> list[dict[str, Any]]:
    """Each layer by name, for the C++. `states` are the inputs of those after the first."""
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


def _forward(i: Run, keep: bool) -> list[Tensor]:
    outputs, threads = _shapes(i, keep), torch.get_num_threads()
    count, tokens = len(i.parameters) // i.present.count("1"), i.x.shape[0]
    if keep:
        states, kept = list(outputs[1].numpy()), outputs[2].numpy()
        C.ask_for_huge_pages(kept)
    else:
        states = (count * [empty(i.x).numpy() for _ in range(min(count - 1, 2))])[: count - 1]
    results = [*states, outputs[0].numpy()]
    for depth, layer in enumerate(described(i, states)):
        own = kept[depth, :tokens] if keep else None
        C.layer_forward(layer=layer, out=results[depth], kept=own, threads=threads)
    return outputs


def _backward(
    i: Run, outputs: Sequence[Tensor], d_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    layers, kept = described(i, list(outputs[1].numpy())), outputs[2].numpy()[:, : i.x.shape[0]]
    named = {f"parameters.{index}": x for index, x in enumerate(i.parameters)}
    found = {name: empty(x) for name, x in named.items() if name in needs}
    d_weights = i.by_layer([_numpy(found.get(name)) for name in named])
    d_tables = [empty(i.table) for _ in layers[:2]] if "table" in needs else []
    d_states = [empty(i.x) for _ in layers[:2]]
    d_next, threads = array(d_out), torch.get_num_threads()
    for depth in reversed(range(len(layers))):
        gradients = d_weights[depth]._asdict() | {"x": d_states[depth % 2].numpy()}
        is_first = depth == len(layers) - 1
        gradients["table"] = d_tables[not is_first].numpy() if d_tables else None
        C.layer_backward(
            layer=layers[depth],
            kept=kept[depth],
            d_out=d_next,
            gradients=gradients,
            threads=threads,
        )
        d_next = gradients["x"]
        if d_tables and not is_first:
            d_tables[0] += d_tables[1]
    return found | {"x": d_states[0]} | ({"table": d_tables[0]} if d_tables else {})


CPU_RUN = Op(
    "cpu_layers",
    Run,
    plain=fused.plain,
    shapes=_shapes,
    kernels={"cpu": Kernel(_forward, _backward)},
)


def run(
    layers: list[Layer],
    x: Tensor,
    table: Tensor,
    layout: PairLayout,
    backend: str,
    rows: Tensor | None,
) -> Tensor:
    """As `stack.run_layers`."""
    fits = rows is None or (
        rows.dtype is torch.int64 and rows.dim() == 1 and 0 < rows.shape[0] <= x.shape[0]
    )
    # A run holds all its states until its weights' gradients are complete, so wide layers go alone.
    alone = not all(map(is_narrow, layers))
    runs = fused.runs_of(layers, cpu_layer_products, alone)
    x = fused.apply(CPU_RUN, "cpu", runs, x, table, layout, rows if fits else None)
    return x if fits else steps.select(x, rows)
