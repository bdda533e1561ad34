"""Attention over padded tensors with a bias per pair."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...layout import PairLayout, as_list
from ..op import Kernel, Op
from .definition import ATTENTION, Attention
from .op import check_operands, prepare_inputs, run


def _ranges(starts: Tensor, counts: Tensor, total: int) -> Tensor:
    """The concatenation of each `arange(start, start + count)`, without synchronizing."""
    shifts = (starts - counts.cumsum(0) + counts).repeat_interleave(counts, output_size=total)
    return torch.arange(total, device=starts.device) + shifts


class _Padding:
    """Converts between padded [graphs * padded, ...] and packed [tokens, ...] tensors.

    It reads the lengths on the CPU. padded.py cannot share it, since under a capacity the sizes are
    only on the device.
    """

    def __init__(self, lengths: Tensor, padded: int, device: torch.device) -> None:
        sizes = as_list(lengths)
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

    def unpad(self, x: Tensor) -> Tensor:
        return x if len(self._tokens) == self._rows else x.index_select(0, self._tokens)

    def pad(self, x: Tensor) -> Tensor:
        if len(x) == self._rows:
            return x
        return x.new_zeros((self._rows, *x.shape[1:])).index_copy_(0, self._tokens, x)


def _unpadded(i: Attention) -> tuple[_Padding, Attention]:
    """Removes the padding. Of the given layout, only `sizes` and `padded` are meaningful."""
    padding = _Padding(i.layout.sizes, i.layout.padded.shape[1], i.q.device)
    q, k, v = map(padding.unpad, i[:3])
    return padding, i._replace(q=q, k=k, v=v, layout=padding.layout)


def _stepwise(inputs: Attention, route: str = "reference") -> Tensor:
    padding, packed = _unpadded(inputs)
    return padding.pad(run(packed, route))


def _kernel(route: str) -> Kernel:
    def forward(inputs: Attention, save: bool) -> list[Tensor]:
        padding, packed = _unpadded(inputs)
        return [padding.pad(x) for x in ATTENTION.kernels[route].forward(packed, save)]

    def backward(
        inputs: Attention, outputs: Sequence[Tensor], grad_out: Tensor, needs: frozenset[str]
    ) -> dict[str, Tensor]:
        padding, packed = _unpadded(inputs)
        grad_out, *outputs = map(padding.unpad, (grad_out, *outputs))
        found = ATTENTION.kernels[route].backward(packed, outputs, grad_out, needs)
        return {name: x if name == "table" else padding.pad(x) for name, x in found.items()}

    return Kernel(forward, backward)


# The packed shapes depend on the lengths' values, so under torch.compile the padding is removed
# inside the operator.
_DENSE = Op(
    "dense_attention",
    Attention,
    reference=_stepwise,
    shapes=ATTENTION.shapes,
    needs_result=True,
)
_DENSE.kernels = {route: _kernel(route) for route in ATTENTION.kernels}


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
    inputs, route = prepare_inputs(
        q, k, v, bias.reshape(-1, heads), layout, dropout_p, scale, backend
    )
    whole = torch.compiler.is_compiling() and route in _DENSE.kernels
    return (_DENSE if whole else _stepwise)(inputs, route).unflatten(0, (graphs, padded))
