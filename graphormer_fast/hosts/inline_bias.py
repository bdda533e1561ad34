"""A bias that the host computes in the same forward as its layers, as Graphormer v1.0 does.

That forward is traced with a marker in place of each layer. In the graph, the markers become calls
to the real layers, and the operators behind the bias become one `Tabulator`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .arguments import NoGain, Unsupported, flatten, flatten_call, unflatten, unflatten_call
from .capture import Probe
from .pairs import Tabulator
from .tracing import is_random, writes


@torch.library.custom_op(
    "graphormer_fast::layer_marker",
    mutates_args=(),
    schema="(Tensor states, Tensor[] tensors, int call) -> Tensor",
)
def _marker(states: Tensor, tensors: Sequence[Tensor], call: int) -> Tensor:
    return states.clone()


_marker.register_fake(lambda states, tensors, call: torch.empty_like(states))


class InlineProgram:
    def __init__(self, probe: Probe) -> None:
        paths = {part: name for name, part in probe.module.named_modules()}
        calls: list[tuple[Any, ...]] = []
        results: dict[nn.Module, Any] = {}

        def leaf(layer: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            """The watched run comes first, and shows what the layer returns."""
            spec, tensors = flatten_call(args, kwargs)
            if not hasattr(probe, "weights"):
                probe.leaves, outputs = None, list[Tensor]()
                out = forward(*args, **kwargs)
                probe.leaves, results[layer] = leaf, flatten(out, outputs)
                if [(x.shape, x.dtype) for x in outputs] != [(tensors[0].shape, tensors[0].dtype)]:
                    raise Unsupported("has layers that return more than their hidden states")
                return out
            calls.append((paths[layer], spec))
            return unflatten(results[layer], [_marker(tensors[0], tensors, len(calls) - 1)])

        probe.leaves = leaf
        if probe.signature.is_single:
            raise NoGain("is given one graph")
        (trace,) = probe.trace()
        if probe.stored:
            raise Unsupported(f"stores {probe.stored[0][1]} in every call")
        self.condition, self.constants, self.result_spec = (
            trace.condition,
            trace.constants,
            trace.result_spec,
        )
        markers = [
            x
            for x in trace.graph.nodes
            if x.target is torch.ops.graphormer_fast.layer_marker.default
        ]
        biases = {
            x: None
            for marker in markers
            for x in marker.args[1][1:]
            if x.meta["value"].dtype.is_floating_point
        }
        if len(biases) != 1:
            raise Unsupported("does not pass its layers one bias")
        (bias,) = biases
        makers = trace.needed_for([bias])
        if any(x >= markers[0] and (writes(x) or x in markers) for x in makers):
            raise Unsupported("changes its bias between its layers")
        self.tabulate = Tabulator(trace, bias)
        self.tabulate.test(
            probe,
            self.constants,
            lambda *x: self.tabulate.function(probe.signature.probe, *x, *self.constants),
        )

        with trace.graph.inserting_before(next(iter(trace.graph.nodes))):
            trace.inputs += map(trace.graph.placeholder, ("module", "bias"))
        for marker in markers:
            tensors = [trace.inputs[-1] if x is bias else x for x in marker.args[1]]
            marker.target, marker.args = (
                _caller(*calls[marker.args[2]]),
                (trace.inputs[-2], tensors),
            )
        kept = [x for x in trace.graph.nodes if is_random(x) or x in markers]
        self.forward = trace.function_for([*trace.results, *kept]).call

    def run(self, module: nn.Module, inputs: list[Any], bias: Tensor) -> Any:
        return unflatten(self.result_spec, self.forward(*inputs, module, bias))[0]


def _caller(path: str, spec: Any) -> Callable[..., Tensor]:
    def call_layer(module: nn.Module, tensors: list[Tensor]) -> Tensor:
        args, kwargs = unflatten_call(spec, tensors)
        return flatten_call([module.get_submodule(path)(*args, **kwargs)], {})[1][0]

    return call_layer
