"""Recognises attention: `q.k`, what is done to those scores, a softmax, and the sum of values."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..limits import MAX_HEAD_DIM
from .arguments import Unsupported
from .registers import (
    GRAPH,
    KEY,
    TOKEN,
    Columns,
    OverKeys,
    Registers,
    Scores,
    features_of,
    field_of,
    places_of,
)
from .scores import MASKED, Term
from .tracing import aten, name_of, named_arguments

NOT_ATTENTION = "multiplies hidden states in a way that is not softmax attention"
_NOT_SOFTMAX = "normalises its attention scores otherwise than a softmax"


def _constant(like: Tensor, number: float) -> Tensor:
    return like.new_full((1, 1, 1, 1), number)


def _is_boolean(node: Any) -> bool:
    """Whether it is a mask, perhaps reshaped or cast to numbers."""
    if node is None or ("value" in node.meta and node.meta["value"].dtype is torch.bool):
        return node is not None
    keeps_values = node.meta.get("is_view") or name_of(node) in ("arranged", "to", "type_as")
    return keeps_values and node.op == "call_function" and _is_boolean(node.args[0])


class AttentionMatcher(Registers):
    def _unscaled(self, x: Columns) -> tuple[Columns, float]:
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
            if x.shape[-2] != len(tokens) or not field_of(x, TOKEN).eq(tokens[:, None]).all():
                raise Unsupported(NOT_ATTENTION)
            if not field_of(x, GRAPH).eq(field_of(a[..., :1, :1], GRAPH)).all():
                raise Unsupported(NOT_ATTENTION)
        if scores is None:
            if a.shape[-1] > MAX_HEAD_DIM:
                raise Unsupported(f"has a head dim of {a.shape[-1]}, above our {MAX_HEAD_DIM}")
            (q, q_scale), (k, k_scale) = (self._unscaled(self._columns(x)) for x in (a, b))
            scores = Scores(q, k, len(q.columns) // a.shape[-1], q_scale * k_scale)
            return self._define(scores, places_of(a[..., :1]) | tokens << KEY)
        if scores.stage != "weights" or not field_of(a, KEY).eq(tokens).all():
            raise Unsupported(NOT_ATTENTION)
        v = self._columns(b)
        if len(v.columns) != len(scores.q.columns):
            raise Unsupported("has values of another head dim than its keys")
        qkv = map(self._read, (scores.q, scores.k, v))
        step = self.graph.call_method("__call__", (self._attend, *qkv))
        step.meta["scores"] = scores
        return self._define(step, places_of(b))

    def _on_scores(self, node: Any, name: str, states: list[Node]) -> Tensor:
        labels, named = self.labels.of(states[0]), named_arguments(node)
        if (scores := self._scores(labels)) is None or len(states) > 1:
            return self._normalized(node, name, scores, labels)
        if name in ("softmax", "amax", "max", "sum") and "dim" in named:
            axis, *others = named["dim"] if isinstance(named["dim"], list) else [named["dim"]]
            keys = field_of(labels, KEY).movedim(axis, -1)
            if others or keys[(0,) * (keys.dim() - 1)].tolist() != list(range(self.probe[1])):
                raise Unsupported(f"applies {name} to its scores over another axis than the keys")
            if name != "softmax":
                places = places_of(labels).narrow(axis, 0, 1)
                places = places if named.get("keepdim") else places.squeeze(axis)
                return self._define(OverKeys(name.removeprefix("a"), scores), places)
        if node.meta.get("value") is None or node.meta["value"].shape != labels.shape:
            raise Unsupported(f"applies {name} to its attention scores")
        if scores.stage == "weights":
            scores = self._after_softmax(node, name, scores, states[0])
        elif scores.stage == "scores" and name in ("softmax", "exp"):
            scores = scores._replace(stage="exp" if name == "exp" else "weights")
        else:
            scores = self._before_softmax(node, name, scores, states[0])
        return self._define(scores, places_of(labels))

    def _normalized(self, node: Any, name: str, scores: Scores | None, labels: Tensor) -> Tensor:
        """Scores minus their maximum, or their exponentials over their sum."""
        other: Any = node.args[1] if name in ("sub", "div") and not node.kwargs else None
        found = self._contents(self.labels.of(other)) if other in self.labels else []
        if not any(isinstance(x, OverKeys) for x in found + self._contents(labels)):
            raise Unsupported("has an attention bias that depends on its hidden states")
        if scores is None or len(found) != 1:
            raise Unsupported(_NOT_SOFTMAX)
        statistic = self.labels.of(other).expand(labels.shape)
        is_own = places_of(statistic).equal(places_of(labels) & -(2**TOKEN))
        if is_own and features_of(statistic).equal(features_of(labels)):
            if (name, found[0].name, scores.stage) == ("sub", "max", "scores"):
                return labels.clone()
            if (name, scores.stage, found[0]) == ("div", "exp", ("sum", scores)):
                return self._define(scores._replace(stage="weights"), places_of(labels))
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
