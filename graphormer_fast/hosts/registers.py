"""What the matcher knows of each element of a layer's tensors, and the graph that it builds.

Every element that depends on the hidden states gets a label: its register, graph, token, key and
feature. A register is a [tokens, features] node of the new graph, or attention scores, or a reason
for refusal. That reason counts only if the layer's first result depends on it.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .arguments import Unsupported
from .labels import Labels
from .scores import Term
from .signature import Arrangement, Axes, Sizes, arrange, arrangement_of, without_repeats
from .tracing import Trace, evaluate

REGISTER, GRAPH, TOKEN, KEY = 44, 40, 36, 32  # each field's lowest bit
APART = "treats some tokens or graphs apart from the others"


class Columns(NamedTuple):
    """Some columns of these registers, laid side by side."""

    registers: tuple[int, ...]
    columns: tuple[int, ...]


class Scores(NamedTuple):
    """What has happened to `q.k` so far. The terms' operands are nodes of the host's graph."""

    q: Columns
    k: Columns
    heads: int
    scale: float
    """All plain numbers that multiply q.k, wherever the host applies them."""
    terms: tuple[Term, ...] = ()
    stage: str = "scores"
    """Then "exp" in a softmax that is spelled out, and "weights" after any."""
    dropout: float = 0.0
    keyless_is_zero: bool = False
    """Whether a query without keys gets zeros. In a plain softmax it gets NaN."""


class OverKeys(NamedTuple):
    """The "max" or "sum" of each query's scores."""

    name: str
    scores: Scores


def take_columns(x: Tensor, columns: range | tuple[int, ...], axis: int = 1) -> Tensor:
    if isinstance(columns, range):
        return x.narrow(axis, columns.start, len(columns))
    return x.index_select(axis, torch.tensor(columns, device=x.device))


def _arranged(x: Tensor, formula: str, factors: Axes, order: Any, sizes: Sizes) -> Tensor:
    """Broadcasts an operand to a result's shape, and puts graphs and tokens first."""
    return without_repeats(arrange(x.expand(evaluate(formula, sizes)), factors, order, sizes))


def field_of(labels: Tensor, lowest: int) -> Tensor:
    return (labels >> lowest) & 15


def features_of(labels: Tensor) -> Tensor:
    return labels & (2**KEY - 1)


def places_of(labels: Tensor) -> Tensor:
    return labels & (2**REGISTER - 2**KEY)


class Registers:
    """`graph` is the new graph. It takes a function for attention, the packed `token_operands`, and
    the `whole_operands`. Those are nodes of the host's graph that do not depend on the hidden
    states, such as masks and weights, apart from the first token operands, which are the states.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace, self.probe, self.labels = trace, trace.signature.probe, Labels()
        self.graph = Graph()
        self._attend, self._tokens, self._whole = map(self.graph.placeholder, ("f", "x", "w"))
        self.token_operands: list[Node] = []
        self.whole_operands: list[Node] = []
        self._registers: list[tuple[Any, int]] = [("fills only a part of a tensor", 0)]
        self._nodes: dict[Any, Node] = {}
        self._node: Any = None
        """The node of the host's graph that is being matched."""

    def _arrangement(self, labels: Tensor, pairs: bool = False) -> Arrangement:
        fields = (GRAPH, TOKEN, KEY) if pairs else (GRAPH, TOKEN)
        if found := arrangement_of([field_of(labels, lowest) for lowest in fields], self.probe):
            return found
        raise Unsupported(APART)

    def _define(self, content: Any, places: Tensor) -> Tensor:
        """Makes a register, and returns the labels of a tensor whose elements have these places."""
        arrangement = self._arrangement(places, isinstance(content, Scores))
        positions = arrange(torch.arange(places.numel()), *arrangement, self.probe)
        features = torch.empty(places.numel(), dtype=torch.int64)
        features[positions] = torch.arange(arrangement.features).expand_as(positions)
        self._registers.append((content, arrangement.features))
        return (len(self._registers) - 1 << REGISTER) | places | features.view(places.shape)

    def _contents(self, labels: Tensor) -> list[Any]:
        found = [self._registers[at][0] for at in (labels >> REGISTER).unique().tolist()]
        for content in found:
            if isinstance(content, str):
                raise Unsupported(content)
        return found

    def _scores(self, labels: Tensor) -> Scores | None:
        found = self._contents(labels)
        if not any(isinstance(content, Scores) for content in found):
            return None
        heads = arrange(features_of(labels), *self._arrangement(labels, True), self.probe)
        if len(found) > 1 or heads[0, 0, 0].tolist() != list(range(found[0].heads)):
            raise Unsupported("treats some attention heads apart from the others")
        return found[0]

    def _columns(self, labels: Tensor) -> Columns:
        if not all(isinstance(content, Node) for content in self._contents(labels)):
            raise Unsupported("uses its attention scores or weights for more than a weighted sum")
        table = arrange(labels - places_of(labels), *self._arrangement(labels), self.probe)
        if not table.eq(table[0, 0]).all():
            raise Unsupported(APART)
        owners = (table[0, 0] >> REGISTER).tolist()
        registers = tuple(dict.fromkeys(owners))
        widths = [self._registers[at][1] for at in registers]
        starts = {at: sum(widths[:place]) for place, at in enumerate(registers)}
        features = features_of(table[0, 0]).tolist()
        return Columns(registers, tuple(map(operator.add, map(starts.get, owners), features)))

    def _read(self, wanted: Columns) -> Node:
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
