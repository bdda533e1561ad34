"""Runs a traced layer on packed tokens, at any size."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..ops.attention.op import attend
from ..ops.description import LinearWeights
from ..ops.layer.stack import run_layers
from ..ops.layer.steps import linear
from .arguments import Unsupported, flatten_call
from .capture import Probe
from .edits import has_values, stamp
from .fusion import describer_of
from .matching import Matcher, Output
from .packing import unpack
from .scope import Scope
from .scores import Packing, PaddedScores
from .signature import GRAPHS
from .tracing import aten, compile_graph, is_random, name_of


def _linear(backend: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Our matmul is faster than torch's for narrow layers."""
    if weight.dim() != 2:
        return torch.nn.functional.linear(x, weight, bias)
    return linear(LinearWeights(weight, bias), x, backend)


class LayerProgram:
    """It holds nothing of a module. Its `inputs` are sizes, arguments, weights and constants."""

    def __init__(self, probe: Probe) -> None:
        """Raises `Unsupported` unless the layer is understood, and agrees with our version."""
        (trace,) = probe.trace()
        matched = Matcher(trace)
        self.condition, self.constants = trace.condition, trace.constants
        self.result_spec, self.stored = trace.result_spec, probe.stored
        self.first_weight = 1 + len(trace.signature.axes)
        self.states = 1 + trace.signature.states[0]
        """The hidden states' index among the inputs."""
        self.graph_first = trace.signature.axes[self.states - 1][0] == GRAPHS
        self.outputs, self.values = matched.outputs, [x.meta["value"] for x in trace.results]
        maps = [x for x, kind in zip(trace.results, self.outputs, strict=True) if kind is None]
        self.maps = maps and trace.function_for(maps)
        """Computes the results that our kernels do not, as a rule the attention weights."""
        self.is_random = any(map(is_random, trace.graph.nodes))
        self.scores = matched.scores
        matmuls = [x for x in matched.graph.nodes if name_of(x) in ("linear", "matmul")]
        self.has_feed_forward = sum(x > matched.attention for x in matmuls) > 1

        function_for = functools.partial(trace.function_for, skipped=matched.on_states)
        terms = [term.operand for term in self.scores.terms]
        passed = [x for x in self.outputs if isinstance(x, Node)]
        operands = matched.token_operands, matched.whole_operands, passed
        self.operands = function_for(operands).call
        self._with_terms, self._terms = function_for((operands, terms)).call, function_for(terms)
        weights = range(self.first_weight, self.first_weight + len(probe.weights))
        is_own = self._terms.is_random or any(at in weights for at in self._terms.used)
        steps = [(x.kind, x.number) for x in self.scores.terms], self.scores.keyless_is_zero
        self._formula = not is_own and repr((self._terms.code, steps, self.scores.heads))
        """Equal for layers that make the same scores of the same arguments."""

        self.describe, self.not_fused = None, ""
        try:
            of_weights = function_for(matched.whole_operands)
            if of_weights.is_random or min(of_weights.used, default=0) < self.first_weight:
                raise Unsupported("has weights that change from call to call")
            self.describe = describer_of(matched).forward
        except Unsupported as reason:
            self.not_fused = str(reason)
        with matched.graph.inserting_before(next(iter(matched.graph.nodes))):
            backend = matched.graph.placeholder("backend")
        for node in matched.graph.find_nodes(op="call_function", target=aten.linear.default):
            node.target, node.args = _linear, (backend, *node.args)
        self.steps = compile_graph(matched.graph).forward

        def ours(*tensors: Tensor) -> list[Any]:
            inputs = [probe.signature.probe, *tensors, *self.constants]
            return self.run(inputs, "reference", None, without_dropout, drops=0.0)[0]

        def without_dropout(describe: Any, weights: Any, *rest: Any) -> Tensor:
            return run_layers([describe(weights, 0.0)], rest[0], rest[1], rest[2], "reference")

        def theirs(*tensors: Tensor) -> list[Any]:
            results = flatten_call([probe.run_host(*tensors)], {})[1]
            return [kind and x for kind, x in zip(self.outputs, results, strict=True)]

        probe.compare(ours, theirs)

    def _prepare(self, inputs: list[Any], backend: str, scope: Scope | None) -> tuple[Any, Any]:
        """The operands and the scores. Layers with the same bias and masks share the scores."""
        key, given, states = None, [inputs[at] for at in self._terms.used], inputs[self.states]
        if scope and self._formula:
            stamps = [(stamp(x), x.requires_grad and id(x)) for x in given]
            key = self._formula, inputs[0], backend, states.dtype is torch.float64, stamps
            if scope.scores and scope.scores[0] == key:
                return self.operands(*inputs), scope.scores[1]
        operands, tensors = self._with_terms(*inputs)
        terms = [x._replace(operand=y) for x, y in zip(self.scores.terms, tensors, strict=True)]
        on_cpu = states.is_cpu and has_values(states) and backend != "triton"
        heads, keyless_is_zero = self.scores.heads, self.scores.keyless_is_zero
        scores = PaddedScores(terms, operands[0][0], heads, keyless_is_zero, scope, on_cpu)
        if scope and key:
            scope.scores = key, scores, given  # alive, so that their ids stay theirs
        return operands, scores

    def run(
        self,
        inputs: list[Any],
        backend: str,
        scope: Scope | None,
        run_layer: Callable[..., Tensor],
        on_reached: Callable[[], None] | None = None,
        drops: float = 1.0,
    ) -> tuple[list[Any], bool]:
        """The result's tensors, with None for maps, and whether the bias came as a table.

        With `on_reached`, equal padding is computed once. It is called if a gradient reaches such
        padding. `run_layer` is called like a `BoundLayer`, and `drops` scales attention's dropout.
        """
        (padded, whole, passed), scores = self._prepare(inputs, backend, scope)
        packing, packed = scores.packing(padded, on_reached is not None)
        tokens, table, layout = packing.tokens, packing.table, packing.layout
        sources = list(zip(packed, padded, strict=True))
        if tokens.drops and packing.dense is not None:
            table = table.view_as(table)  # this layer's own, so its gradient is this layer's alone
            sources.append((table, packing.dense))
        if not self.describe or packing.factors:
            attention = functools.partial(self._attend, packing, table, backend, drops)
            computed = list(self.steps(backend, attention, packed, whole))
        else:
            computed = [run_layer(self.describe, whole, packed[0], table, layout)]

        outputs, others = list[Any](), iter(passed)
        for kind, value in zip(self.outputs, self.values, strict=True):
            if not isinstance(kind, Output):
                outputs.append(kind and next(others))
                continue
            graph_major = (value.strides[0] >= value.strides[1]) == kind.graph_first
            if kind.follows_input and not inputs[self.states].is_contiguous():
                graph_major = padded[0].stride(0) >= padded[0].stride(1)
            rows = computed.pop(0).to(value.dtype)
            out = unpack(rows, tokens, graph_major, sources, on_reached)
            if scope:
                scores.note_output(out, rows, packing)
            outputs.append(out if kind.graph_first else out.transpose(0, 1))
        return outputs, scores.came_as_table

    def _attend(
        self, packing: Packing, table: Tensor, backend: str, drops: float, *qkv: Tensor
    ) -> Tensor:
        heads, rate, scale = self.scores.heads, self.scores.dropout * drops, self.scores.scale
        q, k, v = (x.unflatten(1, (heads, -1)).to(qkv[2].dtype) for x in qkv)
        parts = packing.parts if table is packing.table else table.split(heads, 1)
        table, *others = parts
        factors = dict(zip(packing.factors, others, strict=True))
        return attend(q, k, v, table, packing.layout, rate, scale, backend, **factors).flatten(1)
