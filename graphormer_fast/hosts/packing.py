"""Packs a padded batch's tokens, and computes equal padding tokens only once.

A dropped token has the inputs of an earlier one, its source, and no other token attends to either.
So its output is a copy of its source's, and the model sees the host's value at every position.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..layout import PairLayout


class Tokens:
    """Which positions of [graphs, length] are computed. Positions are flat indices in NumPy."""

    def __init__(
        self, graphs: int, length: int, device: torch.device, hidden: Any = (), repeats: Any = ()
    ) -> None:
        """The positions `hidden[repeats]` are dropped. Each repeats its predecessor there."""
        self.shape, self.drops = (graphs, length), len(repeats) > 0
        is_kept = np.ones(self.shape, bool)
        if self.drops:
            self.dropped = hidden[repeats]
            is_kept.flat[self.dropped] = False
            self.kept = np.flatnonzero(is_kept)
            self.pairs = torch.from_numpy(np.flatnonzero(is_kept[:, :, None] & is_kept[:, None]))
            self.source = is_kept.cumsum() - 1
            """Each position's row among the packed tokens."""
            heads = np.where(is_kept.flat[hidden], self.source[hidden], 0)
            self.source[hidden] = np.maximum.accumulate(heads)
        counts = is_kept.sum(1)
        with torch._C._DisableTorchDispatch():  # the sizes have values, also beside fake tensors
            sizes = torch.from_numpy(counts)
        ids = torch.arange(int(counts @ counts), dtype=torch.int32, device=device)
        self.layout = PairLayout.of(sizes, ids, distinct=True)

    def select(self, x: Tensor, positions: Any) -> Tensor:
        """Rows of [graphs or 1, length or 1, features], without a copy of the others."""
        graphs, length = self.shape
        x = x if x.shape[:2] == self.shape else x.expand(graphs, length, -1)
        if x.stride(0) < x.stride(1):
            x, positions = x.transpose(0, 1), positions % length * graphs + positions // length
        return x.flatten(0, 1).index_select(0, torch.from_numpy(positions))

    def pack(self, x: Tensor) -> Tensor:
        """[graphs or 1, length or 1, features] to [tokens or 1, features]."""
        if x.shape[:2] == (1, 1):
            return x[0]
        return self.select(x, self.kept) if self.drops else x.expand(*self.shape, -1).flatten(0, 1)

    def pack_pairs(self, x: Tensor) -> Tensor:
        """[graphs, length, length, ...] to [pairs, ...]."""
        return x.flatten(0, 2).index_select(0, self.pairs) if self.drops else x.flatten(0, 2)

    def unpack(self, x: Tensor, graph_major: bool) -> Tensor:
        """To [graphs, length, features], with the graphs or the tokens first in memory."""
        if not self.drops:
            x = x.contiguous().view(*self.shape, -1)
            return x if graph_major else x.transpose(0, 1).contiguous().transpose(0, 1)
        (graphs, length), width = self.shape, x.shape[1]
        strides = (length * width, width, 1) if graph_major else (width, graphs * width, 1)
        padded = x.new_empty_strided((graphs, length, width), strides)
        source = self.source if graph_major else self.source.reshape(self.shape).T.ravel()
        rows = padded.as_strided((graphs * length, width), (width, 1))
        torch.index_select(x.detach(), 0, torch.from_numpy(source), out=rows)
        return padded


_captured: set[Tokens] = set()
"""Those that a CUDA graph reads in every replay, and so must outlive the cache."""


@functools.lru_cache(16)
@torch.inference_mode(False)
def _all_tokens(graphs: int, length: int, device: torch.device) -> Tokens:
    return Tokens(graphs, length, device)


def all_tokens(graphs: int, length: int, device: torch.device) -> Tokens:
    """Drops nothing. It is cached, since a CUDA graph can replay no copy of a layout to the GPU."""
    is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    tokens = (Tokens if is_fake else _all_tokens)(graphs, length, device)
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        _captured.add(tokens)
    return tokens


def unpack(
    out: Tensor,
    tokens: Tokens,
    graph_major: bool,
    sources: Sequence[tuple[Tensor, Tensor]],
    on_reached: Callable[[], None] | None,
) -> Tensor:
    """`tokens.unpack` with gradients. `sources` are the layer's inputs, packed and padded."""
    if not (tokens.drops and out.requires_grad):
        return tokens.unpack(out, graph_major)
    sources = [(x, y) for x, y in sources if x.requires_grad and y.shape[1] > 1]
    padded = [y.expand(*tokens.shape, *y.shape[2:]) for _, y in sources]
    return _Unpack.apply(out, tokens, graph_major, on_reached, [x for x, _ in sources], *padded)


class _Unpack(torch.autograd.Function):
    """Gives every position the host's gradient, although tokens were dropped.

    The gradient of a dropped token joins its source's, which is right for the weights. But the two
    tokens' inputs may come from different places, so each share is then moved back to its own row.
    As a rule no gradient reaches the padding, and there is nothing to move.
    """

    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        tokens: Tokens,
        graph_major: bool,
        on_reached: Callable[[], None],
        packed: Sequence[Tensor],
        *padded: Tensor,
    ) -> Tensor:
        ctx.tokens, ctx.on_reached, ctx.shapes = tokens, on_reached, [x.shape for x in padded]
        ctx.edges = [get_gradient_edge(x) for x in (out, *packed)]
        return tokens.unpack(out, graph_major)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens = ctx.tokens
        own, extra = tokens.select(grad, tokens.kept), tokens.select(grad, tokens.dropped)
        moves: list[Any] = [None] * len(ctx.shapes)
        is_reached = bool(extra.count_nonzero())
        if is_reached:
            ctx.on_reached()
            moves = _moves(ctx, own, extra) if moves else moves
        if is_reached or extra.requires_grad:
            own = own.index_add(0, torch.from_numpy(tokens.source[tokens.dropped]), extra)
        return own, None, None, None, None, *moves


def _moves(ctx: Any, own: Tensor, extra: Tensor) -> list[Tensor]:
    """For each padded input, what takes the dropped tokens' gradients from their sources to them.

    One backward pass through the layer serves one dropped token of every source, and with it the
    next tokens whose gradient is the same, as under a mean.
    """
    tokens, is_recorded = ctx.tokens, torch.is_grad_enabled()
    graphs, length = tokens.shape
    dropped, sources = map(torch.from_numpy, (tokens.dropped, tokens.source[tokens.dropped]))
    is_first = sources.diff(prepend=sources[:1] - 1) != 0
    is_new = is_first | extra.roll(1, 0).ne(extra).any(1) | is_recorded
    turns = is_new.cumsum(0)
    turns = turns - turns.where(is_first, 0).cummax(0).values
    moves = [own.new_zeros((graphs * length, *shape[2:])) for shape in ctx.shapes]
    for turn in range(int(turns.max()) + 1):
        members, leaders = turns == turn, (turns == turn) & is_new
        direction = torch.zeros_like(own).index_copy(0, sources[leaders], extra[leaders])
        shares = torch.autograd.grad(
            ctx.edges[:1], ctx.edges[1:], [direction], True, is_recorded, allow_unused=True
        )
        targets, origins = dropped[members], torch.from_numpy(tokens.kept)[sources[members]]
        for at, share in enumerate(shares):
            if share is None:
                continue
            taken = given = share[sources[members]]
            if len(ctx.shapes[at]) == 4:  # a bias: a token's own key moves with it
                dense = share.new_zeros((graphs * length**2, share.shape[1]))
                taken = dense.index_copy(0, tokens.pairs, share).unflatten(0, (-1, length))[origins]
                keys, each = (
                    torch.arange(length).repeat(len(targets), 1),
                    torch.arange(len(targets)),
                )
                keys[each, targets % length], keys[each, origins % length] = (
                    origins % length,
                    targets % length,
                )
                given = taken[each[:, None], keys]
            moves[at] = (
                moves[at].to(share.dtype).index_add(0, targets, given).index_add(0, origins, -taken)
            )
    return [x.view(shape) for x, shape in zip(moves, ctx.shapes, strict=True)]
