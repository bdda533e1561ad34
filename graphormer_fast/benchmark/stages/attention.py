"""Attention alone.

The peers get every help: their padded inputs and dense bias are built beforehand, and their
backward pass stops at that bias, where ours goes on to the table.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import graphormer_fast as gf

from ...layout import PairLayout
from ...reference.attention import packed_attention
from ...reference.compare import relative_error
from .. import cuda_graphs, memory
from ..case import OURS, TOLERANCES, Builders, Case, Contender, Settings, Unavailable, in_turn
from ..peers.compiled import for_each_shape
from ..peers.padding import BUCKET_COUNTS, Bucket, aligned_head_dim, buckets, unpad
from ..timing import fastest
from ..workloads import Workload

PEERS = ("with-plan", "eager", "sdpa", "sdpa-buckets", "compiled", "flex")
_RESULTS = ("the output", *(f"the gradient of {name}" for name in ("q", "k", "v", "the bias")))
# To bound its memory, the reference computes about this many scores at a time.
_REFERENCE_SCORES = 1 << 23

# Takes q, k, v, a bias and the dropout rate.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


@dataclass
class _Call:
    """An attention function with its operands: q, k, v and the bias."""

    attend: Attend
    operands: list[Tensor]
    grad_out: Tensor

    def run(self, training: bool, p: float) -> list[Tensor]:
        """The output and, in training, the gradients of the operands."""
        q, k, v, bias = self.operands
        with torch.set_grad_enabled(training):
            out = self.attend(q, k, v, bias, p)
        if not training:
            return [out]
        grads = torch.autograd.grad(out, self.operands, self.grad_out, materialize_grads=True)
        return [out, *grads]


def _eager(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float, scale: float) -> Tensor:
    scores = torch.baddbmm(bias.flatten(0, 1), q.flatten(0, 1), k.flatten(0, 1).mT, alpha=scale)
    return F.dropout(scores.softmax(-1), p).view(bias.shape) @ v


def _sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float, scale: float) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, bias, p, scale=scale)


def _flex(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float, scale: float) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(q, k, v, lambda score, b, h, i, j: score + bias[b, h, i, j], scale=scale)


@dataclass
class _HeadsFirst:
    """The peers' own layout: [graphs, heads, tokens, ...], with padded keys masked in the bias."""

    function: Callable[..., Tensor]
    head_dim: int
    widened_dim: int

    def pad(self, packed: _Call, bucket: Bucket) -> _Call:
        def padded(x: Tensor) -> Tensor:
            widened = F.pad(bucket.tokens(x), (0, self.widened_dim - self.head_dim))
            return widened.transpose(1, 2).contiguous()

        *qkv, table = packed.operands
        attend = functools.partial(self.function, scale=self.head_dim**-0.5)
        return _Call(attend, [*map(padded, qkv), bucket.bias(table)], padded(packed.grad_out))

    def heads_last(self, results: list[Tensor]) -> list[Tensor]:
        rows = [x[..., : self.head_dim].transpose(1, 2) for x in results[:4]]
        return rows + [x.permute(0, 2, 3, 1) for x in results[4:]]


@dataclass
class _HeadsLast:
    """`dense_attention`'s layout, in which only the lengths tell where the padding is."""

    function: Callable[..., Tensor]

    def pad(self, packed: _Call, bucket: Bucket) -> _Call:
        *qkv, table = packed.operands
        lengths = torch.tensor(bucket.lengths, device=table.device)

        def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
            out = self.function(q, k, v, bias, lengths, p)
            if not isinstance(out, Tensor) or out.shape != q.shape:
                found = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
                raise Unavailable(f"wrong output: {found}, not a tensor of {list(q.shape)}")
            return out

        bias = bucket.bias(table).nan_to_num_(neginf=0).permute(0, 2, 3, 1).contiguous()
        return _Call(attend, [*map(bucket.tokens, qkv), bias], bucket.tokens(packed.grad_out))

    def heads_last(self, results: list[Tensor]) -> list[Tensor]:
        return results


class AttentionRows:
    """Builds the contenders for one pass, inference or training, over one workload."""

    def __init__(self, workload: Workload, settings: Settings, training: bool) -> None:
        config = settings.config
        self.settings, self.training, self.p = settings, training, settings.dropout * training
        self.heads = config.num_attention_heads
        self.head_dim = config.embedding_dim // self.heads
        self.batches = [gf.collate(some, config).to(settings.device) for some in workload.batches]
        self.packed = list(map(self._random_call, self.batches))
        self.expected = functools.cache(self._reference)

    def _random_call(self, batch: gf.GraphBatch) -> _Call:
        settings, generator = self.settings, torch.Generator().manual_seed(0)
        shape = (batch.num_tokens, self.heads, self.head_dim)
        *operands, grad_out = (
            torch.randn(size, generator=generator).to(settings.device, settings.dtype)
            for size in (shape, shape, shape, (batch.num_relations, self.heads), shape)
        )

        def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor, p: float) -> Tensor:
            return gf.attention(q, k, v, table, batch, p, None, settings.backend)

        return _Call(attend, [x.requires_grad_(self.training) for x in operands], grad_out)

    def _reference(self, index: int, per_pair: bool) -> list[Tensor]:
        """A batch's results in fp32. The bias's gradient has a row per pair, or per relation."""
        batch, packed, scale = self.batches[index], self.packed[index], self.head_dim**-0.5
        ids = batch.relation_ids.long()
        pairs = torch.arange(len(ids), device=ids.device)

        def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
            return packed_attention(q, k, v, bias, pairs, batch.sizes, None, p, scale)

        parts, tensors = [], [x.detach() for x in (*packed.operands, packed.grad_out)]
        for heads in torch.arange(self.heads).split(max(_REFERENCE_SCORES // len(ids), 1)):
            *qkv, table, grad_out = (x[:, heads].float() for x in tensors)
            operands = [x.requires_grad_(self.training) for x in (*qkv, table[ids])]
            results = [x.detach() for x in _Call(attend, operands, grad_out).run(self.training, 0)]
            if self.training and not per_pair:  # in fp32, a sum this long would err too much
                sums = torch.zeros(table.shape, dtype=torch.float64)
                results[-1] = sums.index_add(0, ids.cpu(), results[-1].cpu().double()).to(table)
            parts.append(results)
        return [torch.cat(pieces, 1) for pieces in zip(*parts, strict=True)]

    def _error(self, found: list[Tensor], index: int, per_pair: bool) -> float:
        """The largest error among a batch's results. Raises for the first one that is wrong."""
        errors = list(map(relative_error, found, self.expected(index, per_pair and self.training)))
        for name, error in zip(_RESULTS, errors, strict=False):
            if not error <= TOLERANCES[self.settings.dtype]:
                raise Unavailable(f"wrong output: {name} is off by {error:.1e} of its norm")
        return max(errors)

    def _runner(self, calls: list[_Call]) -> Callable[[], None]:
        return in_turn(functools.partial(call.run, self.training, self.p) for call in calls)

    def ours(self, calls: list[_Call] | None = None, note: str = "") -> Contender:
        calls = calls or self.packed
        errors = [self._error(x.run(self.training, 0.0), i, False) for i, x in enumerate(calls)]
        return Contender(self._runner(calls), max(errors), note, peer=False)

    def with_plan(self) -> Contender:
        """Ours, as if no batch came with its launch plan and no plan served a second layer."""

        def planning(call: _Call, batch: gf.GraphBatch) -> _Call:
            def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor, p: float) -> Tensor:
                layout = PairLayout.of(batch.sizes, batch.relation_ids)
                planned = batch.with_layout(layout, batch.num_relations)
                return gf.attention(q, k, v, table, planned, p, None, self.settings.backend)

            return _Call(attend, call.operands, call.grad_out)

        calls = list(map(planning, self.packed, self.batches))
        return self.ours(calls, "making its plan in every call")

    def _layout(self, function: Callable[..., Tensor], aligned: bool = False) -> _HeadsFirst:
        widen = aligned and self.settings.gpu_rows
        dim = self.head_dim
        return _HeadsFirst(function, dim, aligned_head_dim(dim) if widen else dim)

    def _padded(self, layout: _HeadsFirst | _HeadsLast, index: int, count: int) -> list[_Call]:
        """One batch as `count` buckets."""
        pairs = [batch.num_graphs * int(batch.sizes.max()) ** 2 for batch in self.batches]
        copies = 12 if self.training else 1 if layout.function is _sdpa else 2
        scores = (sum(pairs[index:]) + copies * max(pairs)) * self.heads
        memory.require(scores * self.settings.dtype.itemsize, self.settings.device)
        calls = [layout.pad(self.packed[index], x) for x in buckets(self.batches[index], count)]
        for call in calls:
            call.operands = [x.requires_grad_(self.training) for x in call.operands]
        return calls

    def peer(self, layout: _HeadsFirst | _HeadsLast, count: int = 1, note: str = "") -> Contender:
        everything, error = [], 0.0
        for index, batch in enumerate(self.batches):
            calls, parts = self._padded(layout, index, count), buckets(batch, count)
            results = [layout.heads_last(call.run(self.training, 0.0)) for call in calls]
            token_axes = zip(zip(*results, strict=True), (1, 1, 1, 1, 2), strict=False)
            found = [unpad(parts, x, axes) for x, axes in token_axes]
            error = max(error, self._error(found, index, True))
            everything += calls
        return Contender(self._runner(everything), error, note)

    def users(self, function: Callable[..., Tensor]) -> Contender:
        layout = _HeadsLast(function)
        contender = self.peer(layout, note="your own")
        if self.p:  # the dropout masks differ from ours, but must move the output about as far
            (call,), parts = self._padded(layout, 0, 1), buckets(self.batches[0], 1)
            outputs = unpad(parts, call.run(False, self.p)), self.packed[0].run(False, self.p)[0]
            theirs, ours = (relative_error(x, self.expected(0, True)[0]) for x in outputs)
            dropped = self.p * len(self.batches[0].relation_ids) * self.heads
            if dropped >= 100 and not ours / 2 <= theirs <= 2 * ours:
                raise Unavailable(
                    f"wrong output: dropout moves it by {theirs:.1e} of its norm, not about "
                    f"{ours:.1e}; if it has none, pass --dropout 0"
                )
        return contender

    def best_buckets(self) -> Contender:
        if all(len(batch.sizes.unique()) == 1 for batch in self.batches):
            raise Unavailable("the same as sdpa, since no graph is padded")
        layout, device = self._layout(_sdpa, aligned=True), self.settings.device
        count = fastest(BUCKET_COUNTS, lambda n: self._runner(self._padded(layout, 0, n)), device)
        return self.peer(layout, count, f"{count} buckets")

    def compiled(self, function: Callable[..., Tensor], note: str = "") -> Contender:
        built = for_each_shape(function, len(self.batches))
        return self.peer(self._layout(built, aligned=function is _flex), note=note)

    def flex(self) -> Contender:
        if self.training and self.settings.device.type == "cpu":
            raise Unavailable("it has no backward pass on a CPU")
        return self.compiled(_flex, "without dropout, which it lacks" if self.p else "")

    def builders(self) -> Builders:
        users = self.settings.contenders.items()
        rows: Builders = {
            OURS: self.ours,
            **{name: functools.partial(self.users, function) for name, function in users},
            "eager": lambda: self.peer(self._layout(_eager)),
            "sdpa": lambda: self.peer(self._layout(_sdpa, aligned=True)),
            "sdpa-buckets": self.best_buckets,
            "compiled": lambda: self.compiled(_eager),
            "flex": self.flex,
        }
        if not self.settings.gpu_rows:
            return rows
        replayed = cuda_graphs.replayed_rows(rows, self.settings.device)
        return rows | {"with-plan": self.with_plan} | replayed


def case(workload: Workload, settings: Settings, training: bool) -> Case:
    torch.compiler.reset()
    rows = AttentionRows(workload, settings, training)
    flops = 4 * workload.pairs() * settings.config.embedding_dim * (3 if training else 1)
    work, shape = "forward+backward" if training else "forward", f"{rows.heads} x {rows.head_dim}"
    return Case("attention", work, workload, shape, flops, rows.builders(), training)
