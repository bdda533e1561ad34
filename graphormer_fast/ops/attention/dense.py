"""Attention over padded tensors with a bias per pair."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...layout import PairLayout
from ..op import Kernel, Op
from .op import ATTENTION, Attention, check_operands, run, settle


def _ranges(starts: Tensor, counts: Tensor, total: int) -> Tensor:
    """The concatenation of `arange(start, start + count)`, without waiting for the device."""
    shifts = (starts - counts.cumsum(0) + counts).repeat_interleave(counts, output_size=total)
    return torch.arange(total, device=starts.device) + shifts


class _Packing:
    """Between [graphs x padded, ...] and the real tokens alone."""

    def __init__(self, lengths: Tensor, padded: int, device: torch.device) -> None:
        sizes = lengths.tolist()
        for graph, size in enumerate(sizes):
            if not 0 <= size <= padded:
                raise ValueError(f"graph {graph}: length {size} is not between 0 and {padded}")
        counts, total = lengths.to(device, non_blocking=True), sum(sizes)
        self._rows = len(sizes) * padded
        self._tokens = _ranges(torch.arange(len(sizes), device=device) * padded, counts, total)
        # The bias is its own table, in which a pair's id is the pair's position.
        keys = counts.repeat_interleave(counts, output_size=total)
        ids = _ranges(self._tokens * padded, keys, sum(size * size for size in sizes)).int()
        self.layout = PairLayout.of(lengths, ids, distinct=True)

    def pack(self, x: Tensor) -> Tensor:
        return x if len(self._tokens) == self._rows else x.index_select(0, self._tokens)

    def unpack(self, x: Tensor) -> Tensor:
        if len(x) == self._rows:
            return x
        return x.new_zeros((self._rows, *x.shape[1:])).index_copy_(0, self._tokens, x)


def _packed(i: Attention) -> tuple[_Packing, Attention]:
    """From padded tokens, whose layout has `sizes` and `padded` alone."""
    packing = _Packing(i.layout.sizes, i.layout.padded.shape[1], i.q.device)
    q, k, v = map(packing.pack, i[:3])
    return packing, i._replace(q=q, k=k, v=v, layout=packing.layout)


def _stepwise(inputs: Attention, route: str = "reference") -> Tensor:
    packing, packed = _packed(inputs)
    return packing.unpack(run(packed, route))


def _kernel(route: str) -> Kernel:
    def forward(inputs: Attention, keep: bool) -> list[Tensor]:
        packing, packed = _packed(inputs)
        return [packing.unpack(x) for x in ATTENTION.kernel(route).forward(packed, keep)]

    def backward(
        inputs: Attention, outputs: Sequence[Tensor], d_out: Tensor, needs: frozenset[str]
    ) -> dict[str, Tensor]:
        packing, packed = _packed(inputs)
        d_out, *outputs = map(packing.pack, (d_out, *outputs))
        found = ATTENTION.kernel(route).backward(packed, outputs, d_out, needs)
        return {name: x if name == "table" else packing.unpack(x) for name, x in found.items()}

    return Kernel(forward, backward)


# The lengths decide the packed shapes, so for a compiler the packing is part of the operator.
_DENSE = Op(
    "dense_attention",
    Attention,
    plain=_stepwise,
    shapes=ATTENTION.shapes,
    kernels={route: _kernel(route) for route in ATTENTION.kernels},
    needs_result=True,
)


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    lengths: Tensor | Sequence[int],
    dropout_p: float = 0.0,
    scale: float | Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`attention` for padded inputs: graph b's tokens are the first `lengths[b]`.

    q, k, v and the result are [graphs, tokens, heads, head_dim], and `bias` is
    [graphs, tokens, tokens, heads]. Padding is never read; its outputs and gradients are zero.
    """
    check_operands("graphs, tokens, heads, head_dim", q, k, v, "bias", bias)
    graphs, padded, heads, _ = q.shape
    if bias.shape != (graphs, padded, padded, heads):
        raise ValueError(
            f"bias must be [graphs, tokens, tokens, heads] = {[graphs, padded, padded, heads]}, "
            f"not {list(bias.shape)}"
        )
    if graphs * padded**2 >= 2**31:
        raise ValueError(f"bias has {graphs * padded**2} pairs; the most is 2^31 - 1")
    given = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths, device="cpu")
    if given.is_floating_point() or given.dtype == torch.bool:
        raise TypeError(f"lengths must be integers, not {given.dtype}")
    if given.shape != (graphs,):
        raise ValueError(f"lengths must have shape [{graphs}], not {list(given.shape)}")
    sizes = given.cpu().long().contiguous()
    if isinstance(scale, Tensor):  # its gradient sums over all of q
        padding = torch.arange(padded, device="cpu") >= sizes[:, None]
        q = q.masked_fill(padding.to(q.device, non_blocking=True)[:, :, None, None], 0)
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    nothing = q.new_empty((graphs, padded, 0), dtype=torch.int32)
    layout = PairLayout(sizes, nothing, True, nothing, nothing)
    inputs, route = settle(q, k, v, bias.reshape(-1, heads), layout, dropout_p, scale, backend)
    whole = torch.compiler.is_compiling() and route in _DENSE.kernels
    return (_DENSE if whole else _stepwise)(inputs, route).unflatten(0, (graphs, padded))
