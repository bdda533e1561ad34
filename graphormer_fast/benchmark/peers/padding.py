"""Packed tokens and pairs as the padded tensors that peers need, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...batch import GraphBatch

BUCKET_COUNTS = (2, 4, 8, 16)


def aligned_head_dim(head_dim: int) -> int:
    """SDPA's fused GPU kernels take only multiples of 8, and leave the rest to a slow path."""
    return math.ceil(head_dim / 8) * 8


@dataclass
class Bucket:
    """Some graphs of a batch, padded to the largest of them."""

    batch: GraphBatch
    graphs: list[int]

    @property
    def lengths(self) -> list[int]:
        return self.batch.sizes[self.graphs].tolist()

    def tokens(self, x: Tensor) -> Tensor:
        """Pads the bucket's part of [batch.num_tokens, ...] to [graphs, tokens, ...]."""
        pieces = x.detach().split(self.batch.sizes.tolist())
        return torch.nn.utils.rnn.pad_sequence([pieces[g] for g in self.graphs], batch_first=True)

    def bias(self, table: Tensor, pair_bias: Tensor | None = None) -> Tensor:
        """[graphs, heads, tokens, tokens], with -inf for the padding's keys."""
        side, pairs = max(self.lengths), self.batch.sizes.square().tolist()
        # Fused GPU kernels copy a bias whose rows are not aligned.
        pitch = side if table.is_cpu else math.ceil(side / 16) * 16
        bias = table.new_zeros((len(self.graphs), table.shape[1], side, pitch))[..., :side]
        ids = self.batch.relation_ids.to(table.device).long().split(pairs)
        extra = None if pair_bias is None else pair_bias.detach().split(pairs)
        for slot, g, n in zip(bias, self.graphs, self.lengths, strict=True):
            slot[:, :, n:] = float("-inf")
            slot[:, :n, :n] = table.detach().T[:, ids[g]].view(-1, n, n)
            if extra:
                slot[:, :n, :n] += extra[g].T.view(-1, n, n)
        return bias


def buckets(batch: GraphBatch, count: int) -> list[Bucket]:
    """The batch's graphs, sorted by size and cut into at most `count` parts."""
    order = batch.sizes.argsort(stable=True) if count > 1 else torch.arange(batch.num_graphs)
    return [Bucket(batch, part.tolist()) for part in order.chunk(count)]


def unpad(parts: Sequence[Bucket], padded: Sequence[Tensor], axes: int = 1) -> Tensor:
    """Packs the buckets' [graphs, tokens, ...], or with two `axes` their pairs, in batch order."""
    found = {
        g: x[(slice(n),) * axes].flatten(0, axes - 1)
        for bucket, tensor in zip(parts, padded, strict=True)
        for g, n, x in zip(bucket.graphs, bucket.lengths, tensor.detach(), strict=True)
    }
    return torch.cat([found[g] for g in sorted(found)])
