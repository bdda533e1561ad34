"""Rewrites a layer's FX graph for packed tokens, whatever its names and memory layouts.

Every element that depends on the hidden states gets a label: its register, graph, token, key and
feature. Labels lie in storages as the elements do, so views need no rules of their own. A register
is a [tokens, features] node of the new graph, or attention scores, or a reason for refusal.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..limits import MAX_HEAD_DIM
from .arguments import Unsupported
from .labels import ELEMENTWISE, MOVES, ON_AN_AXIS, ON_LAST_AXIS, Labels
from .scores import MASKED, Term
from .signature import GRAPHS, Arrangement, Axes, Sizes, arrange, arrangement_of, without_repeats
from .tracing import Trace, aten, evaluate, name_of, named_arguments, tensor_inputs, writes

_REGISTER, _GRAPH, _TOKEN, _KEY = 44, 40, 36, 32  # each field's lowest bit
_OTHER_SIZES = (5, 1009)

NOT_ATTENTION = "multiplies hidden states in a way that is not softmax attention"
_NOT_SOFTMAX = "normalises its attention scores otherwise than a softmax"
_APART = "treats some tokens or graphs apart from the others"


class _Columns(NamedTuple):
    """Some columns of these registers, laid side by side."""

    registers: tuple[int, ...]
    columns: tuple[int, ...]


class Scores(NamedTuple):
    """What has happened to `q.k` so far. The terms' operands are nodes of the host's graph."""

    q: _Columns
    k: _Columns
    heads: int
    scale: float
    """All plain numbers that multiply q.k, wherever the host applies them."""
    terms: tuple[Term, ...] = ()
    stage: str = "scores"
    """Then "exp" in a softmax that is spelled out, and "weights" after any."""
    dropout: float = 0.0
    keyless_is_zero: bool = False
    """Whether a query without keys gets zeros. In a plain softmax it gets NaN."""


class _OverKeys(NamedTuple):
    """The "max" or "sum" of each query's scores."""

    name: str
    scores: Scores


class Output(NamedTuple):
    node: Node
    graph_first: bool
    """Whether the axes are [graphs, tokens, width], and not tokens first."""
    follows_input: bool
    """Whether its order in memory is that of the input, as in `x + branch`."""


def take_columns(x: Tensor, columns: range | tuple[int, ...], axis: int = 1) -> Tensor:
    if isinstance(columns, range):
        return x.narrow(axis, columns.start, len(columns))
    return x.index_select(axis, torch.tensor(columns, device=x.device))


def _arranged(x: Tensor, formula: str, factors: Axes, order: Any, sizes: Sizes) -> Tensor:
    """Broadcasts an operand to a result's shape, and puts graphs and tokens first."""
    return without_repeats(arrange(x.expand(evaluate(formula, sizes)), factors, order, sizes))


def _constant(like: Tensor, number: float) -> Tensor:
    return like.new_full((1, 1, 1, 1), number)


def _is_boolean(node: Any) -> bool:
    """Whether it is a mask, perhaps reshaped or cast to numbers."""
    if node is None or ("value" in node.meta and node.meta["value"].dtype is torch.bool):
        return node is not None
    keeps_values = node.meta.get("is_view") or name_of(node) in ("arranged", "to", "type_as")
    return keeps_values and node.op == "call_function" and _is_boolean(node.args[0])


def _field(labels: Tensor, lowest: int) -> Tensor:
    return (labels >> lowest) & 15


def _features(labels: Tensor) -> Tensor:
    return labels & (2**_KEY - 1)


def _places(labels: Tensor) -> Tensor:
    return labels & (2**_REGISTER - 2**_KEY)


class Matcher:
    """Raises `Unsupported` for all but one softmax attention between steps on single tokens.

    `graph` is the new graph. It takes a function for attention, the packed `token_operands`, and
    the `whole_operands`. Those are nodes of the host's graph that do not depend on the hidden
    states, such as masks and weights, apart from the first token operands, which are the states.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace, self.probe, self.labels = trace, trace.signature.probe, Labels()
        self.graph = Graph()
        self._attend, self._tokens, self._whole = map(self.graph.placeholder, ("f", "x", "w"))
        self.token_operands: list[Node] = []
        self.whole_operands: list[Node] = []
        self.on_states: set[Node] = set()
        self._registers: list[tuple[Any, int]] = [("fills only a part of a tensor", 0)]
        self._nodes: dict[Any, Node] = {}
        self._read_storages: set[int] = set()

        nodes = list(trace.graph.nodes)
        graphs, tokens = (torch.arange(length) for length in self.probe)
        places = (graphs[:, None, None] << _GRAPH) | (tokens[:, None] << _TOKEN)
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
                if _places(labels).eq(_places(labels[..., :1])).all():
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
            self.labels.fill(result, len(self._registers) - 1 << _REGISTER)

    def _result(self, node: Any, name: str, states: list[Node]) -> Tensor:
        labels = [self.labels.of(x) for x in states]
        contents = [content for x in labels for content in self._contents(x)]
        on_pairs = [x for x in contents if isinstance(x, Scores | _OverKeys)]
        if name == "detach":
            if not all(isinstance(x, _OverKeys) and x.name == "max" for x in contents):
                raise Unsupported("detaches hidden states")
            return labels[0].clone()
        if name in ("to", "to_copy", "type_as"):
            dtype = node.meta["value"].dtype
            if not dtype.is_floating_point:
                raise self._unknown(node)
            if on_pairs:
                return labels[0]
            cast = self.graph.call_method("to", (self._read(self._columns(labels[0])), dtype))
            return self._define(cast, _places(labels[0]))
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
            raise Unsupported(_APART)

    # Registers

    def _arrangement(self, labels: Tensor, pairs: bool = False) -> Arrangement:
        fields = (_GRAPH, _TOKEN, _KEY) if pairs else (_GRAPH, _TOKEN)
        if found := arrangement_of([_field(labels, lowest) for lowest in fields], self.probe):
            return found
        raise Unsupported(_APART)

    def _define(self, content: Any, places: Tensor) -> Tensor:
        """Makes a register, and returns the labels of a tensor whose elements have these places."""
        arrangement = self._arrangement(places, isinstance(content, Scores))
        positions = arrange(torch.arange(places.numel()), *arrangement, self.probe)
        features = torch.empty(places.numel(), dtype=torch.int64)
        features[positions] = torch.arange(arrangement.features).expand_as(positions)
        self._registers.append((content, arrangement.features))
        return (len(self._registers) - 1 << _REGISTER) | places | features.view(places.shape)

    def _contents(self, labels: Tensor) -> list[Any]:
        found = [self._registers[at][0] for at in (labels >> _REGISTER).unique().tolist()]
        for content in found:
            if isinstance(content, str):
                raise Unsupported(content)
        return found

    def _scores(self, labels: Tensor) -> Scores | None:
        found = self._contents(labels)
        if not any(isinstance(content, Scores) for content in found):
            return None
        heads = arrange(_features(labels), *self._arrangement(labels, True), self.probe)
        if len(found) > 1 or heads[0, 0, 0].tolist() != list(range(found[0].heads)):
            raise Unsupported("treats some attention heads apart from the others")
        return found[0]

    def _columns(self, labels: Tensor) -> _Columns:
        if not all(isinstance(content, Node) for content in self._contents(labels)):
            raise Unsupported("uses its attention scores or weights for more than a weighted sum")
        table = arrange(labels - _places(labels), *self._arrangement(labels), self.probe)
        if not table.eq(table[0, 0]).all():
            raise Unsupported(_APART)
        owners = (table[0, 0] >> _REGISTER).tolist()
        registers = tuple(dict.fromkeys(owners))
        widths = [self._registers[at][1] for at in registers]
        starts = {at: sum(widths[:place]) for place, at in enumerate(registers)}
        features = _features(table[0, 0]).tolist()
        return _Columns(registers, tuple(map(operator.add, map(starts.get, owners), features)))

    def _read(self, wanted: _Columns) -> Node:
        """The node of the new graph that holds these columns."""
        if wanted not in self._nodes:
            nodes, widths = zip(*(self._registers[at] for at in wanted.registers), strict=True)
            node = nodes[0] if len(nodes) == 1 else self.graph.call_function(torch.cat, (nodes, 1))
            first, count = wanted.columns[0], len(wanted.columns)
            run = range(first, first + count)
            if sum(widths) == 1 < count:
                node = self.graph.call_method("expand", (node, -1, count))
            elif wanted.columns != tuple(range(sum(widths))):
                columns = run if wanted.columns == tuple(run) else wanted.columns
                node = self.graph.call_function(take_columns, (node, columns))
            self._nodes[wanted] = node
        return self._nodes[wanted]

    # Operands that the host's own operators compute

    def _whole_operand(self, operand: Node) -> Node:
        self.whole_operands.append(operand)
        item = self.graph.call_function(
            operator.getitem, (self._whole, len(self.whole_operands) - 1)
        )
        item.meta["operand"] = operand
        return item

    def _host_step(self, function: Any, operand: Node, *others: Any) -> Node:
        """Appends a node to the host's graph."""
        with self.trace.graph.inserting_before(self.trace.output):
            node = self.trace.graph.call_function(function, (operand, *others))
        node.meta["storages"] = operand.meta["storages"]
        return node

    def _arrange(self, operand: Node, arrangement: Arrangement) -> Node:
        """As [graphs, tokens, features], or with pairs, broadcast to the present node's result."""
        formula = self._node.meta["value"].formula
        return self._host_step(_arranged, operand, formula, *arrangement, self.trace.sizes)

    def _token_operand(self, operand: Node) -> Node:
        self.token_operands.append(operand)
        arguments = self._tokens, len(self.token_operands) - 1
        return self.graph.call_function(operator.getitem, arguments)

    # Steps on single tokens

    def _elementwise(self, node: Any, labels: list[Tensor]) -> Tensor:
        shape = node.meta["value"].shape
        places = _places(labels[0]).expand(shape)
        if self._is_on_pairs(node):
            raise Unsupported("has an attention bias that depends on its hidden states")
        if not all(_places(other).expand(shape).equal(places) for other in labels):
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
        places, axis = _places(x), named.get("dim", -1)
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

    # Attention

    def _unscaled(self, x: _Columns) -> tuple[_Columns, float]:
        """The columns from before they were multiplied by plain numbers, and those numbers."""
        step = self._registers[x.registers[0]][0]
        is_scaling = name_of(step) in ("mul", "div") and isinstance(step.args[1], int | float)
        if len(x.registers) > 1 or not is_scaling or step.kwargs:
            return x, 1.0
        source = step.meta["source"]
        x, scale = self._unscaled(
            source._replace(columns=tuple(source.columns[c] for c in x.columns))
        )
        return x, scale * step.args[1] if name_of(step) == "mul" else scale / step.args[1]

    def _matmul(self, a: Tensor, b: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Queries with keys, or attention weights with values."""
        if a.dim() < 2 or b.dim() < 2:
            raise Unsupported(NOT_ATTENTION)
        a, b = (x.expand(*shape[:-2], *x.shape[-2:]) for x in (a, b))
        scores, tokens = self._scores(a), torch.arange(self.probe[1])
        b = b if scores else b.transpose(-1, -2)
        for x in (a, b):
            if x.shape[-2] != len(tokens) or not _field(x, _TOKEN).eq(tokens[:, None]).all():
                raise Unsupported(NOT_ATTENTION)
            if not _field(x, _GRAPH).eq(_field(a[..., :1, :1], _GRAPH)).all():
                raise Unsupported(NOT_ATTENTION)
        if scores is None:
            if a.shape[-1] > MAX_HEAD_DIM:
                raise Unsupported(f"has a head dim of {a.shape[-1]}, above our {MAX_HEAD_DIM}")
            (q, q_scale), (k, k_scale) = (self._unscaled(self._columns(x)) for x in (a, b))
            scores = Scores(q, k, len(q.columns) // a.shape[-1], q_scale * k_scale)
            return self._define(scores, _places(a[..., :1]) | tokens << _KEY)
        if scores.stage != "weights" or not _field(a, _KEY).eq(tokens).all():
            raise Unsupported(NOT_ATTENTION)
        v = self._columns(b)
        if len(v.columns) != len(scores.q.columns):
            raise Unsupported("has values of another head dim than its keys")
        qkv = map(self._read, (scores.q, scores.k, v))
        step = self.graph.call_method("__call__", (self._attend, *qkv))
        step.meta["scores"] = scores
        return self._define(step, _places(b))

    def _on_scores(self, node: Any, name: str, states: list[Node]) -> Tensor:
        labels, named = self.labels.of(states[0]), named_arguments(node)
        if (scores := self._scores(labels)) is None or len(states) > 1:
            return self._normalized(node, name, scores, labels)
        if name in ("softmax", "amax", "max", "sum") and "dim" in named:
            axis, *others = named["dim"] if isinstance(named["dim"], list) else [named["dim"]]
            keys = _field(labels, _KEY).movedim(axis, -1)
            if others or keys[(0,) * (keys.dim() - 1)].tolist() != list(range(self.probe[1])):
                raise Unsupported(f"applies {name} to its scores over another axis than the keys")
            if name != "softmax":
                places = _places(labels).narrow(axis, 0, 1)
                places = places if named.get("keepdim") else places.squeeze(axis)
                return self._define(_OverKeys(name.removeprefix("a"), scores), places)
        if node.meta.get("value") is None or node.meta["value"].shape != labels.shape:
            raise Unsupported(f"applies {name} to its attention scores")
        if scores.stage == "weights":
            scores = self._after_softmax(node, name, scores, states[0])
        elif scores.stage == "scores" and name in ("softmax", "exp"):
            scores = scores._replace(stage="exp" if name == "exp" else "weights")
        else:
            scores = self._before_softmax(node, name, scores, states[0])
        return self._define(scores, _places(labels))

    def _normalized(self, node: Any, name: str, scores: Scores | None, labels: Tensor) -> Tensor:
        """Scores minus their maximum, or their exponentials over their sum."""
        other: Any = node.args[1] if name in ("sub", "div") and not node.kwargs else None
        found = self._contents(self.labels.of(other)) if other in self.labels else []
        if not any(isinstance(x, _OverKeys) for x in found + self._contents(labels)):
            raise Unsupported("has an attention bias that depends on its hidden states")
        if scores is None or len(found) != 1:
            raise Unsupported(_NOT_SOFTMAX)
        statistic = self.labels.of(other).expand(labels.shape)
        is_own = _places(statistic).equal(_places(labels) & -(2**_TOKEN))
        if is_own and _features(statistic).equal(_features(labels)):
            if (name, found[0].name, scores.stage) == ("sub", "max", "scores"):
                return labels.clone()
            if (name, scores.stage, found[0]) == ("div", "exp", ("sum", scores)):
                return self._define(scores._replace(stage="weights"), _places(labels))
        raise Unsupported(_NOT_SOFTMAX)

    def _after_softmax(self, node: Any, name: str, scores: Scores, weights: Node) -> Scores:
        if name == "dropout" and not scores.dropout:
            return scores._replace(dropout=float(node.args[1]))
        if name == "nan_to_num" and not named_arguments(node).get("nan"):
            return scores._replace(keyless_is_zero=True)
        term = self._term(node, name, weights)
        if term and term.kind == "mask" and term.number == 0:
            code = self.trace.function_for(term.operand).code
            for at, x in enumerate(scores.terms):
                if x.kind == "mask" and self.trace.function_for(x.operand).code == code:
                    # The same mask twice leaves no weight, as -inf does in the kernels.
                    terms = (
                        *scores.terms[:at],
                        x._replace(number=-math.inf),
                        *scores.terms[at + 1 :],
                    )
                    return scores._replace(terms=terms, keyless_is_zero=True)
            term = Term("multiply", self._host_step(aten.logical_not.default, term.operand))
        if term is None or term.kind != "multiply":
            raise Unsupported(f"changes its attention weights after the softmax, with {name}")
        factor = term.operand or self._host_step(_constant, self.token_operands[0], term.number)
        return scores._replace(terms=(*scores.terms, Term("weigh", factor)))

    def _before_softmax(self, node: Any, name: str, scores: Scores, given: Node) -> Scores:
        term = self._term(node, name, given)
        if scores.stage == "exp":  # zeros among the exponentials are a mask
            if term and term.kind == "mask" and term.number == 0:
                term = term._replace(number=-math.inf)
            elif term and term.kind == "multiply" and _is_boolean(term.operand):
                mask = self._host_step(aten.logical_not.default, term.operand)
                term = Term("mask", mask, -math.inf)
            else:
                term = None
        if term is None or (term.kind == "mask" and term.number > MASKED):
            raise Unsupported(f"applies {name} to its attention scores")
        scale = scores.scale * term.number if term.kind == "multiply" else scores.scale
        return scores._replace(scale=scale, terms=(*scores.terms, term))

    def _term(self, node: Any, name: str, scores: Node) -> Term | None:
        arrangement = self._arrangement(self.labels.of(scores), True)
        is_first = node.args[0] is scores
        other: Any = node.args[int(is_first)] if node.args[1:] else None
        is_tensor = isinstance(other, Node) and "value" in other.meta and other is not scores
        alpha = named_arguments(node).get("alpha", 1)
        if name in ("add", "sub") and is_tensor and (is_first or (name, alpha) == ("add", 1)):
            return Term(
                "add", self._arrange(other, arrangement), alpha if name == "add" else -alpha
            )
        if name == "mul" or (name == "div" and is_first and not node.kwargs):
            if isinstance(other, int | float):
                return Term("multiply", None, other if name == "mul" else 1 / other)
            if is_tensor and name == "div":
                other = self._host_step(aten.reciprocal.default, other)
            return Term("multiply", self._arrange(other, arrangement)) if is_tensor else None

        if name == "masked_fill" and is_first:
            mask, fill = node.args[1:]
        elif name == "index_put" and is_first and len(node.args[1]) == 1 and not any(node.args[3:]):
            (mask,), fill = node.args[1:3]
        elif name == "where" and len(node.args) == 3:
            mask, fill = node.args[0], node.args[2 if node.args[1] is scores else 1]
        else:
            return None
        value, fill = mask.meta["value"], self.trace.number_of(fill)
        if value.dtype != torch.bool or fill is None:
            return None
        for _ in range(
            len(node.meta["value"].shape) - len(value.shape) if name == "index_put" else 0
        ):
            mask = self._host_step(aten.unsqueeze.default, mask, -1)
        if name == "where" and node.args[1] is scores:
            mask = self._host_step(aten.logical_not.default, mask)
        return Term("mask", self._arrange(mask, arrangement), fill)
