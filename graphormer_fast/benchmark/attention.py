"""Attention alone.

The peers get every help: their padded inputs and dense bias are built beforehand, and their
backward pass stops at that bias, where ours goes on to the table.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import GraphBatch
from ..data.collation import collate
from ..layout import PairLayout
from ..ops.attention.op import attention
from ..reference.attention import packed_attention
from . import memory
from .case import OURS, TOLERANCES, Case, Contender, Settings, Unavailable, in_turn, relative_error
from .padding import BUCKET_COUNTS, Bucket, aligned_head_dim, buckets, unpad
from .timing import fastest
from .workloads import Graph, Workload

PEERS = ("with-plan", "eager", "sdpa", "sdpa-buckets", "compiled", "flex")
_RESULTS = ("the output", *(f"the gradient of {name}" for name in ("q", "k", "v", "the bias")))
# The reference takes as many heads at a time as have so many scores.
_REFERENCE_SCORES = 1 << 23

# Takes q, k, v, a bias and the dropout rate.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


@dataclass
class _Inputs:
    attend: Attend
    operands: list[Tensor]
    d_out: Tensor

    def run(self, training: bool, p: float) -> list[Tensor]:
        """The output and, in training, the gradients of the operands."""
        q, k, v, bias = self.operands
        with torch.set_grad_enabled(training):
            out = self.attend(q, k, v, bias, p)
        if not training:
            return [out]
        return [out, *torch.autograd.grad(out, self.operands, self.d_out, materialize_grads=True)]


def _packed(batch: GraphBatch, settings: Settings, training: bool) -> _Inputs:
    heads = settings.config.num_attention_heads
    shape = (batch.num_tokens, heads, settings.config.embedding_dim // heads)
    generator = torch.Generator().manual_seed(0)
    *operands, d_out = (
        torch.randn(size, generator=generator).to(settings.device, settings.dtype)
        for size in (shape, shape, shape, (batch.num_relations, heads), shape)
    )

    def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor, p: float) -> Tensor:
        return attention(q, k, v, table, batch, p)

    return _Inputs(attend, [x.requires_grad_(training) for x in operands], d_out)


def _expected(packed: _Inputs, batch: GraphBatch, training: bool, per_pair: bool) -> list[Tensor]:
    """In plain PyTorch and fp32. The bias's gradient is the table's, or else the pairs'."""
    ids, (_, heads, head_dim) = batch.relation_ids.long(), packed.d_out.shape
    own_ids = torch.arange(len(ids), device=ids.device)

    def plain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
        return packed_attention(q, k, v, bias, own_ids, batch.sizes, None, p, head_dim**-0.5)

    parts = []
    for some in torch.arange(heads).split(max(_REFERENCE_SCORES // len(ids), 1)):
        *qkv, table, d_out = (x.detach()[:, some].float() for x in (*packed.operands, packed.d_out))
        inputs = _Inputs(plain, [x.requires_grad_(training) for x in (*qkv, table[ids])], d_out)
        results = [x.detach() for x in inputs.run(training, 0.0)]
        if training and not per_pair:  # in fp32, a sum this long would err more than is allowed
            sums = torch.zeros(table.shape, dtype=torch.float64)
            results[-1] = sums.index_add(0, ids.cpu(), results[-1].cpu().double()).to(table)
        parts.append(results)
    return [torch.cat(pieces, 1) for pieces in zip(*parts, strict=True)]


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

    def inputs(self, packed: _Inputs, bucket: Bucket) -> _Inputs:
        *qkv, table = packed.operands
        *qkv, d_out = (
            F.pad(bucket.tokens(x), (0, self.widened_dim - self.head_dim))
            .transpose(1, 2)
            .contiguous()
            for x in (*qkv, packed.d_out)
        )
        attend = functools.partial(self.function, scale=self.head_dim**-0.5)
        return _Inputs(attend, [*qkv, bucket.bias(table)], d_out)

    def heads_last(self, results: list[Tensor]) -> list[Tensor]:
        rows = [x[..., : self.head_dim].transpose(1, 2) for x in results[:4]]
        return rows + [x.permute(0, 2, 3, 1) for x in results[4:]]


@dataclass
class _HeadsLast:
    """`dense_attention`'s layout, in which only the lengths tell where the padding is."""

    function: Callable[..., Tensor]

    def inputs(self, packed: _Inputs, bucket: Bucket) -> _Inputs:
        *qkv, table = packed.operands
        lengths = torch.tensor(bucket.lengths, device=table.device)

        def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
            out = self.function(q, k, v, bias, lengths, p)
            if not isinstance(out, Tensor) or out.shape != q.shape:
                found = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
                raise Unavailable(f"wrong output: {found}, not a tensor of {list(q.shape)}")
            return out

        bias = bucket.bias(table).nan_to_num_(neginf=0).permute(0, 2, 3, 1).contiguous()
        return _Inputs(attend, [*map(bucket.tokens, qkv), bias], bucket.tokens(packed.d_out))

    def heads_last(self, results: list[Tensor]) -> list[Tensor]:
        return results


class _Work:
    """One pass over one workload."""

    def __init__(self, batches: list[list[Graph]], settings: Settings, training: bool) -> None:
        self.settings, self.training, self.p = settings, training, settings.dropout * training
        self.batches = [collate(graphs, settings.config).to(settings.device) for graphs in batches]
        self.packed = [_packed(batch, settings, training) for batch in self.batches]
        self.expected = functools.cache(
            lambda index, per_pair: _expected(
                self.packed[index], self.batches[index], training, per_pair
            )
        )

    def _error(self, found: list[Tensor], index: int, per_pair: bool) -> float:
        """Of one batch's results. Refuses the first that is wrong."""
        errors = []
        expected = self.expected(index, per_pair and self.training)
        for name, x, truth in zip(_RESULTS, found, expected, strict=False):
            errors.append(relative_error([x], [truth]))
            if not errors[-1] <= TOLERANCES[self.settings.dtype]:
                raise Unavailable(f"wrong output: {name} is off by {errors[-1]:.1e} of its norm")
        return max(errors)

    def _runner(self, inputs: list[_Inputs]) -> Callable[[], None]:
        return in_turn(functools.partial(one.run, self.training, self.p) for one in inputs)

    def _unpadded(self, inputs: list[_Inputs], note: str = "") -> Contender:
        found = [one.run(self.training, 0.0) for one in inputs]
        error = max(self._error(results, index, False) for index, results in enumerate(found))
        return Contender(self._runner(inputs), error, note, peer=False)

    def with_plan(self) -> Contender:
        """As if no batch came with its plan, and no plan served more than one layer."""

        def planned(one: _Inputs, batch: GraphBatch) -> _Inputs:
            def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor, p: float) -> Tensor:
                layout = PairLayout.of(batch.sizes, batch.relation_ids)
                return attention(q, k, v, table, batch.with_layout(layout, batch.num_relations), p)

            return _Inputs(attend, one.operands, one.d_out)

        inputs = list(map(planned, self.packed, self.batches))
        return self._unpadded(inputs, "making its plan in every call")

    def _layout(self, function: Callable[..., Tensor], aligned: bool = False) -> _HeadsFirst:
        head_dim = self.packed[0].d_out.shape[2]
        widened = aligned_head_dim(head_dim, self.settings.device) if aligned else head_dim
        return _HeadsFirst(function, head_dim, widened)

    def _padded(self, layout: _HeadsFirst | _HeadsLast, index: int, count: int) -> list[_Inputs]:
        heads, item = self.packed[0].d_out.shape[1], self.settings.dtype.itemsize
        pairs = [batch.num_graphs * int(batch.sizes.max()) ** 2 for batch in self.batches]
        copies = 8 if self.training else 1 if layout.function is _sdpa else 2
        memory.require(
            (sum(pairs[index:]) + copies * max(pairs)) * heads * item, self.settings.device
        )
        parts = buckets(self.batches[index], count)
        inputs = [layout.inputs(self.packed[index], part) for part in parts]
        for one in inputs:
            one.operands = [x.requires_grad_(self.training) for x in one.operands]
        return inputs

    def peer(self, layout: _HeadsFirst | _HeadsLast, count: int = 1, note: str = "") -> Contender:
        everything, error = [], 0.0
        for index, batch in enumerate(self.batches):
            inputs, parts = self._padded(layout, index, count), buckets(batch, count)
            results = zip(
                *(layout.heads_last(one.run(self.training, 0.0)) for one in inputs), strict=True
            )
            found = [
                unpad(parts, x, axes) for x, axes in zip(results, (1, 1, 1, 1, 2), strict=False)
            ]
            error = max(error, self._error(found, index, True))
            everything += inputs
        return Contender(self._runner(everything), error, note)

    def users(self, function: Callable[..., Tensor]) -> Contender:
        layout = _HeadsLast(function)
        contender = self.peer(layout, note="your own")
        if self.p:  # masks differ, but not how far they move the output
            (inputs,), parts = self._padded(layout, 0, 1), buckets(self.batches[0], 1)
            outputs = unpad(parts, inputs.run(False, self.p)), self.packed[0].run(False, self.p)[0]
            theirs, ours = (relative_error([x], self.expected(0, True)[:1]) for x in outputs)
            dropped = self.p * len(self.batches[0].relation_ids) * inputs.d_out.shape[2]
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
        # Each batch's shape gets code of its own, with and without dropout.
        config = torch._dynamo.config
        config.cache_size_limit = max(config.cache_size_limit, 2 * len(self.batches))
        built = torch.compile(function, dynamic=False, fullgraph=True)
        return self.peer(self._layout(built, aligned=function is _flex), note=note)

    def flex(self) -> Contender:
        if self.training and self.settings.device.type == "cpu":
            raise Unavailable("it has no backward pass on a CPU")
        return self.compiled(_flex, "without dropout, which it lacks" * bool(self.p))

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        users = self.settings.contenders.items()
        return {
            OURS: lambda: self._unpadded(self.packed),
            **({} if self.settings.device.type == "cpu" else {"with-plan": self.with_plan}),
            **{name: functools.partial(self.users, function) for name, function in users},
            "eager": lambda: self.peer(self._layout(_eager)),
            "sdpa": lambda: self.peer(self._layout(_sdpa, aligned=True)),
            "sdpa-buckets": self.best_buckets,
            "compiled": lambda: self.compiled(_eager),
            "flex": self.flex,
        }


def cases(workload: Workload, settings: Settings) -> Iterator[Case]:
    width, heads = settings.config.embedding_dim, settings.config.num_attention_heads
    for training in (False, True):
        torch.compiler.reset()
        contenders = _Work(workload.batches, settings, training).contenders()
        flops = 4 * workload.pairs() * width * (3 if training else 1)
        name = "forward+backward" if training else "forward"
        yield Case(
            "attention", name, workload, f"{heads} x {width // heads}", flops, contenders, training
        )
