"""From a host's padded bias and masks to the table and the layout that our kernels take."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout import PairLayout
from .edits import has_values, stamp
from .packing import Tokens, all_tokens
from .scope import Scope

MASKED = -9000.0
"""A score this low gets no weight. Hosts mask with -inf, -1e9 or -1e4, which bf16 rounds up."""
LOWEST = -1e30
"""The kernels scale scores before the exponential, which must not make finite ones infinite."""


class Term(NamedTuple):
    """One step on the scores or the weights, with the operand or else the number.

    "add" adds their product, and "multiply" multiplies the scores. "mask" writes the number into
    the scores where the operand is true. "weigh" multiplies the weights after the softmax.
    """

    kind: str
    operand: Any
    """[graphs, queries, keys, heads], with 1 for each axis that it does not vary along."""
    number: float = 1.0


class Packing(NamedTuple):
    tokens: Tokens
    table: Tensor
    """[rows, heads], and beside it as many columns for each of the `factors`."""
    layout: PairLayout
    factors: tuple[str, ...]
    """Those of "score_factor" and "weight_factor" that there are."""
    parts: list[Tensor]
    """The table split into the bias and the factors, once for all layers."""
    dense: Tensor | None
    """If the table needs a gradient and has a row for each pair: the padded tensor behind it."""
    repeats: Any
    """Which of the hidden tokens are dropped."""


def _sees_all(top: Tensor) -> Tensor:
    """Whether a query with this highest score has only keys that a finite number masks."""
    return (top <= MASKED) & (top > -math.inf)


def _is_per_head(operand: Tensor) -> bool:
    return operand.shape[:3] == (1, 1, 1)


class PaddedScores:
    """The bias and masks of one call, which all layers that are given them share.

    The scores for q.k = 0 stay `rows` with `ids` for as long as they can. After that `rows` is
    dense, like a term's operand, and there are no ids.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        states: Tensor,
        heads: int,
        keyless_is_zero: bool,
        scope: Scope | None,
        on_cpu: bool,
    ) -> None:
        """`states` is [graphs, tokens, width]. Only `on_cpu` can values be read without waiting."""
        self._shape, self._heads, self._on_cpu = (states.shape[0], states.shape[1]), heads, on_cpu
        self.rows = states.new_zeros((1, 1), dtype=torch.promote_types(states.dtype, torch.float32))
        self.ids: Any = self.rows.int()[None]
        self._factors: dict[str, Any] = {}
        self._packings: dict[bytes, Packing] = {}
        self._hidden = self._repeats = np.zeros(0, np.int64)
        self._latest: tuple[Any, ...] = ()
        is_filled = self._apply(terms, scope)
        self.came_as_table = self.ids is not None
        if on_cpu:
            rows = self.rows.detach()
            some, every = ~(rows.amax(-1) <= MASKED).numpy(), (rows.amin(-1) > MASKED).numpy()
            heads_that_attend = some.view(np.uint8) + every  # none, some or all
            if self.ids is not None:
                heads_that_attend = heads_that_attend.take(self.ids.numpy())
            attends, by_all = heads_that_attend > 0, heads_that_attend > 1
        if not on_cpu or not by_all.any(-1).all():
            top = self._serve_keyless_queries(keyless_is_zero, is_filled)
            attends = on_cpu and attends | _sees_all(top).any(3).numpy()
        if self._factors:
            factors = [x.to(self.rows.dtype) for x in self._factors.values()]
            if self.ids is not None and all(map(_is_per_head, factors)):
                parts = [self.rows, *(x[0, 0] for x in factors)]
            else:
                parts, self.ids = [self._dense(), *factors], None
            shape = *torch.broadcast_shapes(*(x.shape[:-1] for x in parts)), heads
            self.rows = torch.cat([x.expand(shape) for x in parts], -1)
        if on_cpu:
            self._find_repeats(np.broadcast_to(attends, (*self._shape, self._shape[1])))

    def _dense(self) -> Tensor:
        return self.rows if self.ids is None else F.embedding(self.ids, self.rows)

    def _fill(self, mask: Tensor, value: float) -> None:
        if self.ids is None or mask.shape[3] > 1:
            self.rows, self.ids = torch.where(mask, value, self._dense()), None
        else:
            self.ids = torch.where(mask[..., 0], len(self.rows), self.ids)
            self.rows = F.pad(self.rows, (0, 0, 0, 1), value=value)

    def _scale(self, name: str, factor: Tensor) -> None:
        self._factors[name] = self._factors[name] * factor if name in self._factors else factor

    def _apply(self, terms: Sequence[Term], scope: Scope | None) -> list[Tensor]:
        """Returns the masks that replace q.k by a number which q.k would still change."""
        is_zero, masks, dtype = True, list[Tensor](), self.rows.dtype
        for at, (kind, operand, number) in enumerate(terms):
            if kind == "weigh":
                self._scale("weight_factor", operand)
            elif kind == "multiply" and operand is None:
                self.rows = self.rows * number
            elif kind == "multiply":
                self._scale("score_factor", operand)
                if self.ids is not None and _is_per_head(operand):
                    self.rows = self.rows if is_zero else self.rows * operand[0, 0].to(dtype)
                elif not is_zero:
                    self.rows, self.ids = self._dense() * operand.to(dtype), None
            elif kind == "mask":
                # Added to the lowest number, q.k vanishes too, but still gets a gradient.
                is_last = all(x.kind == "weigh" for x in terms[at + 1 :])
                is_absorbed = is_last and not masks and not torch.is_grad_enabled()
                self._fill(operand, min(number, LOWEST) if is_absorbed else number)
                masks += [operand] * (number > -math.inf and not is_absorbed)
                factor = self._factors.get("score_factor")
                if factor is not None and not _is_per_head(factor):  # it may be infinite there
                    self._factors["score_factor"] = torch.where(operand, 0, factor)
            elif is_zero and scope and (table := scope.table_of(operand)):
                self.rows, self.ids = table.rows.to(dtype) * number, table.ids
            else:
                added = operand.to(dtype) if number == 1 else operand.to(dtype) * number
                self.rows, self.ids = added if is_zero else self._dense() + added, None
            is_zero &= kind in ("weigh", "multiply")
        return masks

    def _serve_keyless_queries(self, keyless_is_zero: bool, masks: list[Tensor]) -> Tensor:
        """A query whose keys are all masked gets NaN under -inf, and else attends to all of them.

        Returns each query's highest score, [graphs, queries, 1, heads].
        """
        with torch.no_grad():
            top = self._dense().amax(2, keepdim=True)
        if not keyless_is_zero:
            is_empty = top == -math.inf
            self._fill(is_empty if self.ids is None else is_empty.any(3, keepdim=True), math.nan)
        is_low = (self.rows < LOWEST) & (self.rows > -math.inf)
        self.rows = torch.where(is_low, self.rows - self.rows.detach() + LOWEST, self.rows)
        if masks and (not has_values(top) or _sees_all(top).any()):
            for mask in masks:
                self._scale("score_factor", ~mask)
        return top

    def _find_repeats(self, attends: Any) -> None:
        """A token is hidden if no other attends to it. It repeats the graph's previous hidden
        token if both have the same scores, their own places aside."""
        self._hidden = np.flatnonzero(attends.sum(1, np.int32) == attends.diagonal(0, 1, 2))
        graph, place = np.divmod(self._hidden, self._shape[1])
        at = np.flatnonzero(graph[1:] == graph[:-1]) + 1
        graph, later, earlier = graph[at], place[at], place[at - 1]
        scores = self.rows.detach() if self.ids is None else self.ids[..., None]
        scores = scores.expand(*attends.shape, -1)

        def differ(first: Any, second: Any) -> Any:
            a, b = (scores[tuple(map(torch.from_numpy, where))] for where in (first, second))
            return (a.numpy() != b.numpy()).any(-1) & (attends[first] | attends[second])

        by_key, each = differ((graph, later), (graph, earlier)), np.arange(len(at))
        by_key[each, later] = differ((graph, later, later), (graph, earlier, earlier))
        by_key[each, earlier] = False
        self._repeats = at[~by_key.any(1)]

    def packing(self, operands: Sequence[Tensor], drops: bool) -> tuple[Packing, list[Tensor]]:
        """Packs these [graphs, tokens, features] tensors, of which the first is the states.

        With `drops`, it drops each repeat whose rows in all of them repeat too.
        """
        repeats, states = self._repeats if drops else self._repeats[:0], None
        if (
            (len(repeats) or not self._on_cpu)
            and self._latest
            and self._latest[0] == stamp(operands[0])
        ):
            _, repeats, states = self._latest
        for x in operands[states is not None :]:
            if len(repeats) and x.shape[1] > 1:
                select = all_tokens(*self._shape, x.device).select
                a, b = (select(x.detach(), self._hidden[at]) for at in (repeats, repeats - 1))
                if not a.equal(b):
                    repeats, states = repeats[a.eq(b).all(1).numpy()], None
        if (key := repeats.tobytes()) not in self._packings:
            self._packings[key] = self._pack(repeats)
        pack = self._packings[key].tokens.pack
        # A gradient must pass through the padded states, which the model may have kept.
        states = pack(operands[0]) if states is None or operands[0].requires_grad else states
        return self._packings[key], [states, *map(pack, operands[1:])]

    def note_output(self, padded: Tensor, packed: Tensor, packing: Packing) -> None:
        """If the next layer gets these states unchanged, it need not compare and pack them."""
        is_copy = not (self._on_cpu or padded.is_contiguous() or padded.requires_grad)
        if len(packing.repeats) or is_copy:
            self._latest = stamp(padded), packing.repeats, packed.detach()

    def _pack(self, repeats: Any) -> Packing:
        (graphs, length), device, dense = self._shape, self.rows.device, None
        tokens, columns = all_tokens(graphs, length, device), self._heads * (1 + len(self._factors))
        if len(repeats):
            tokens = Tokens(graphs, length, device, self._hidden, repeats)
        if self.ids is None:
            dense = self.rows.expand(graphs, length, length, columns)
            table, layout = tokens.pack_pairs(dense), tokens.layout
        else:
            ids = tokens.pack_pairs(self.ids.expand(graphs, length, length))
            table, layout = self.rows.expand(-1, columns), tokens.layout.with_ids(ids)
        if self._on_cpu:
            # The kernels take NumPy views, after which `stamp` is slow. So never the host's memory.
            is_own = tokens.drops or self.ids is not None
            table = (
                table.contiguous() if is_own else table.clone(memory_format=torch.contiguous_format)
            )
        else:
            # Each layer is an operator of its own, so what all would repeat is done here: the sort
            # for the table's gradient, and making a head's biases adjacent.
            if table.requires_grad and not layout.distinct:
                table, layout = F.embedding(layout.ids, table), tokens.layout
            table = table.T.contiguous().T
        dense, parts = dense if table.requires_grad else None, [table]
        if self._factors:
            parts = [x.contiguous() if self._on_cpu else x for x in table.split(self._heads, 1)]
        return Packing(tokens, table, layout, tuple(self._factors), parts, dense, repeats)
