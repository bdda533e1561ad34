"""Rewrites a layer's FX graph for packed tokens, whatever its names and memory layouts."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from .arguments import Unsupported
from .attention_matching import AttentionMatcher
from .labels import ELEMENTWISE, MOVES, ON_AN_AXIS, ON_LAST_AXIS
from .registers import (
    APART,
    GRAPH,
    REGISTER,
    TOKEN,
    OverKeys,
    Scores,
    places_of,
)
from .signature import GRAPHS
from .tracing import Trace, aten, evaluate, name_of, named_arguments, tensor_inputs, writes

_OTHER_SIZES = (5, 1009)


class Output(NamedTuple):
    node: Node
    graph_first: bool
    """Whether the axes are [graphs, tokens, width], and not tokens first."""
    follows_input: bool
    """Whether its order in memory is that of the input, as in `x + branch`."""


class Matcher(AttentionMatcher):
    """Raises `Unsupported` for all but one softmax attention between steps on single tokens."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.on_states: set[Node] = set()
        self._read_storages: set[int] = set()

        nodes = list(trace.graph.nodes)
        graphs, tokens = (torch.arange(length) for length in self.probe)
        places = (graphs[:, None, None] << GRAPH) | (tokens[:, None] << TOKEN)
        for index in trace.signature.states:
            states = ordered = trace.inputs[1 + index]
            if trace.signature.axes[index][0] != GRAPHS:
                ordered = self._host_step(torch.transpose, states, 0, 1)
            own = places if trace.signature.axes[index][0] == GRAPHS else places.transpose(0, 1)
            own = own.expand(states.meta["value"].shape)
            self.labels.of(states).copy_(self._define(self._token_operand(ordered), own))
        for self._node in nodes:
            self._visit(self._node)
        self.outputs = self._outputs()
        self.graph.output([x.node for x in self.outputs if isinstance(x, Output)])
        self.graph.eliminate_dead_code()
        found = [node for node in self.graph.nodes if "scores" in node.meta]
        if len(found) != 1:
            raise Unsupported(f"has {len(found) or 'no'} softmax attentions among its tokens")
        self.attention, self.scores = found[0], found[0].meta["scores"]

    def _outputs(self) -> list[Output | Node | None]:
        """A node is a result without hidden states. None is one that only the host computes."""
        outputs: list[Any] = []
        for node in self.trace.results:
            try:
                outputs.append(self._output(node) if node in self.labels else node)
            except Unsupported:
                if not any(isinstance(output, Output) for output in outputs):
                    raise
                outputs.append(None)
        return outputs

    def _output(self, node: Node) -> Output:
        labels = self.labels.of(node)
        columns, order = self._columns(labels), self._arrangement(labels).order
        self._check_size(node, labels, 1)
        for step in (1, -1):
            if labels.dim() == 3 and labels.shape[:2][::step] == self.probe and order[-1] >= 2:
                if places_of(labels).eq(places_of(labels[..., :1])).all():
                    out = self._read(columns)
                    return Output(out, step == 1, name_of(out) not in ON_LAST_AXIS)
        raise Unsupported("does not return [graphs, tokens, width] or [tokens, graphs, width]")

    def _visit(self, node: Any) -> None:
        inputs = tensor_inputs(node)
        if node.op != "call_function" or not any(x in self.labels for x in inputs):
            if writes(node) and node.meta["storages"] & self._read_storages:
                raise Unsupported("changes a mask, bias or weight in place after using it")
            return
        self.on_states.add(node)
        if node.meta["is_view"] and name_of(node) != "detach":
            return
        self._read_storages.update(*(x.meta["storages"] for x in inputs))
        results = [node] if "value" in node.meta else sorted(node.users, key=lambda x: x.args[1])
        try:
            labels = self._result(node, name_of(node), [x for x in inputs if x in self.labels])
            if results[:1] != [node] and (not results or results[0].args[1]):
                raise self._unknown(node)
            self.labels.of(results[0]).copy_(labels)
            results, refusal = results[1:], "uses the place of its largest score"
        except Unsupported as reason:
            refusal = str(reason)
        self._registers.append((refusal, 0))
        for result in results:
            self.labels.fill(result, len(self._registers) - 1 << REGISTER)

    def _result(self, node: Any, name: str, states: list[Node]) -> Tensor:
        labels = [self.labels.of(x) for x in states]
        contents = [content for x in labels for content in self._contents(x)]
        on_pairs = [x for x in contents if isinstance(x, Scores | OverKeys)]
        if name == "detach":
            if not all(isinstance(x, OverKeys) and x.name == "max" for x in contents):
                raise Unsupported("detaches hidden states")
            return labels[0].clone()
        if name in ("to", "to_copy", "type_as"):
            dtype = node.meta["value"].dtype
            if not dtype.is_floating_point:
                raise self._unknown(node)
            if on_pairs:
                return labels[0]
            cast = self.graph.call_method("to", (self._read(self._columns(labels[0])), dtype))
            return self._define(cast, places_of(labels[0]))
        if name in MOVES and len(states) == len(tensor_inputs(node)):
            return self.labels.moved(node, self.probe)
        for x, own in zip(states, labels, strict=True):
            self._check_size(x, own, 2 if self._scores(own) else 1)
        if name in ("matmul", "bmm") and all(x in states for x in node.args):
            a, b = map(self.labels.of, node.args)
            return self._matmul(a, b, node.meta["value"].shape)
        if on_pairs:
            return self._on_scores(node, name, states)
        if name in ELEMENTWISE or torch.Tag.pointwise in node.target.tags:
            return self._elementwise(node, labels)
        if name in ON_LAST_AXIS | ON_AN_AXIS and states == [node.args[0]] and "value" in node.meta:
            return self._on_last_axis(node, name)
        raise self._unknown(node)

    def _unknown(self, node: Node) -> Unsupported:
        if "batch_norm" in name_of(node):
            return Unsupported("mixes tokens and graphs in a BatchNorm")
        return Unsupported(f"applies {name_of(node)}, which may mix tokens or graphs")

    def _is_on_pairs(self, node: Node) -> bool:
        return node.meta["value"].formula.count("sizes[1]") > 1

    def _check_size(self, node: Node, labels: Tensor, token_axes: int) -> None:
        """A slice such as `x[:, :10]` is whole at the probe's size, but not at every size."""
        graphs, tokens = 1 if self.probe[0] == 1 else _OTHER_SIZES[0], _OTHER_SIZES[1]
        elements = math.prod(evaluate(node.meta["value"].formula, (graphs, tokens)))
        at_probe = self.probe[0] * self.probe[1] ** token_axes
        if elements * at_probe != labels.numel() * graphs * tokens**token_axes:
            raise Unsupported(APART)

    def _elementwise(self, node: Any, labels: list[Tensor]) -> Tensor:
        shape = node.meta["value"].shape
        places = places_of(labels[0]).expand(shape)
        if self._is_on_pairs(node):
            raise Unsupported("has an attention bias that depends on its hidden states")
        if not all(places_of(other).expand(shape).equal(places) for other in labels):
            raise Unsupported(f"mixes tokens outside attention, in {name_of(node)}")
        sources = []

        def operand(x: Node) -> Node:
            if x in self.labels:
                sources.append(self._columns(self.labels.of(x).expand(shape)))
                return self._read(sources[-1])
            is_scalar = "value" not in x.meta or not x.meta["value"].shape
            if is_scalar:
                return self._whole_operand(x)
            return self._token_operand(self._arrange(x, self._arrangement(places)))

        packet = getattr(aten, name_of(node), None) if writes(node) else node.target.overloadpacket
        if (target := getattr(packet, node.target._overloadname, None)) is None:
            raise self._unknown(node)
        step = self.graph.call_function(target, *map_arg((node.args, node.kwargs), operand))
        step.meta["source"] = sources[0]
        return self._define(step, places)

    def _on_last_axis(self, node: Any, name: str) -> Tensor:
        x, shape, named = (
            self.labels.of(node.args[0]),
            node.meta["value"].shape,
            named_arguments(node),
        )
        places, axis = places_of(x), named.get("dim", -1)
        axes = list(axis) if isinstance(axis, list) else [axis]
        is_last = axes in ([-1], [x.dim() - 1]) and (name in ON_LAST_AXIS or "dim" in named)
        if not is_last or not places.eq(places[..., :1]).all():
            raise Unsupported(f"mixes tokens or graphs outside attention, in {name}")
        is_batched = name == "matmul" and len(node.args[1].meta["value"].shape) != 2
        if is_batched or len(named.get("normalized_shape", [0])) != 1:
            raise self._unknown(node)
        if "dim" in named:
            named["dim"] = [-1] if isinstance(axis, list) else -1
        columns = self._columns(x)
        tokens, is_grouped = self._read(columns), len(columns.columns) != x.shape[-1]
        if is_grouped:  # as in a norm per head
            tokens = self.graph.call_method("unflatten", (tokens, 1, (-1, x.shape[-1])))
        named = map_arg(named, lambda x: tokens if x in self.labels else self._whole_operand(x))
        args = tuple(named.values())[: len(node.args)]
        step = self.graph.call_function(node.target, args, {x: named[x] for x in node.kwargs})
        places = places[..., :1].expand(shape) if len(shape) == places.dim() else places[..., 0]
        if is_grouped or len(shape) != x.dim():
            step = self.graph.call_method("reshape", (step, -1, self._arrangement(places).features))
        return self._define(step, places)
