"""What the replaced modules share during one call of the model around them.

Everything here saves work only. Entries are found by their tensors' stamps, so an edit to a tensor
is a miss and never a stale result.
"""

import contextvars
import weakref
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..compat.sizes import PAIR_FIELDS
from .edits import stamp


class Table(NamedTuple):
    """A tensor over padded pairs, as `rows[ids]`."""

    rows: Tensor
    """[relations, features]"""
    ids: Tensor
    """[graphs, queries, keys], int32"""


def saves_through_hooks() -> bool:
    """Whether autograd's saved tensors go through hooks, as under activation checkpointing."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are active"):
            return False
    except RuntimeError:
        return True


def is_observed(x: Tensor) -> bool:
    """Whether the user waits for this tensor's own gradient."""
    return x.retains_grad or bool(x._backward_hooks)


@dataclass
class Scope:
    batch: Mapping[str, Any]
    """The argument that has our collator's `sizes`, or else empty."""
    is_grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    scores: tuple[Any, ...] = ()
    """The latest layer's key and `PaddedScores`."""
    maps: list[weakref.ref[Any]] = field(default_factory=list)
    _tables: dict[Hashable, tuple[Table, Tensor, Any]] = field(default_factory=dict)

    def numbering(self, tensors: Iterable[Tensor]) -> tuple[int | None, Tensor | None]:
        """The collator's bound on the distinct pairs and its ids, if these tensors are all its own.

        The batch may have been edited since, so both must be checked.
        """
        own = [id(self.batch.get(name)) for name in PAIR_FIELDS]
        if not all(id(x) in own for x in tensors):
            return None, None
        return self.batch["sizes"].relations, self.batch.get("relation_ids")

    def add_table(self, table: Table, dense: Tensor, pairs: Tensor, maker: Any) -> None:
        """The host gets `dense`, and `pairs` is its view as [graphs, queries, keys, features]."""
        if not (maker.is_result_kept and dense.requires_grad):
            self._tables[stamp(pairs)] = table, dense, maker

    def table_of(self, pairs: Tensor) -> Table | None:
        """The table of a tensor that is still as we made it, in its values and for autograd."""
        if not self._tables or not (found := self._tables.get(stamp(pairs))):
            return None
        table, dense, maker = found
        step = pairs.grad_fn
        while step is not dense.grad_fn and step and not isinstance(step, BackwardCFunction):
            step = next(iter(step.next_functions), (None,))[0]  # through views of `dense`
        if step is not dense.grad_fn or pairs.requires_grad != dense.requires_grad:
            return None
        maker.is_table_used = True
        return None if is_observed(dense) else table

    def close(self) -> None:
        """Ends the call. A model that keeps its bias may ask for that tensor's gradient, which a
        table bypasses, so it gets no table from now on."""
        for maps in filter(lambda x: x is not None, [reference() for reference in self.maps]):
            maps.computed()  # type: ignore[union-attr]
        made = [
            (weakref.ref(x.untyped_storage()), y)
            for _, x, y in self._tables.values()
            if x.requires_grad
        ]
        self._tables, self.scores = {}, ()
        for memory, maker in made:
            maker.is_result_kept |= memory() is not None


active: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


def current_scope() -> Scope | None:
    """None in a checkpointed part, which runs again after the call and must then do the same."""
    scope = active.get()
    if scope is None or scope.is_grad_enabled != torch.is_grad_enabled():
        return None
    return None if scope.is_grad_enabled and saves_through_hooks() else scope
