"""Which axes of a host's tensors run over graphs, and which over tokens."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import TreeSpec, Unsupported

Sizes = tuple[Any, ...]
"""A padded batch's graphs and tokens, followed by the lengths of its free axes."""

Axis = tuple[str, int]
"""("graphs", n) is n times the graphs long, as with heads folded in. ("tokens", n) is n shorter
than the tokens, ("fixed", n) has length n, and ("free", n) has length `sizes[n]`."""
Axes = tuple[Axis, ...]
GRAPHS, TOKENS, NODES = ("graphs", 1), ("tokens", 0), ("tokens", 1)


def shape_at(axes: Axes, sizes: Sizes) -> tuple[int, ...]:
    return tuple(
        [
            n if kind == "fixed"
            else sizes[0] * n if kind == "graphs"
            else sizes[1] - n if kind == "tokens"
            else sizes[n]
            for kind, n in axes
        ]
    )  # fmt: skip


def count(axes: Axes, kind: str) -> int:
    return sum(axis[0] == kind for axis in axes)


class Signature(NamedTuple):
    """All that a trace assumes of a call. It holds for any number of graphs and tokens."""

    spec: TreeSpec
    axes: tuple[Axes, ...]
    states: tuple[int, ...] = ()
    """The indices of the tensors that are a layer's hidden states."""
    free: tuple[int, ...] = ()
    """The lengths at which the free axes are traced."""
    dtypes: tuple[torch.dtype, ...] = ()
    device: torch.device = torch.device("cpu")
    autocast: torch.dtype | None = None
    is_single: bool = False
    """Whether there is one graph. torch's symbolic sizes stand for 2 and more."""

    @property
    def probe(self) -> Sizes:
        """The sizes at which the module is traced, analysed and tested."""
        return 1 if self.is_single else 3, 7, *self.free

    def with_setting(self, setting: Sequence[Any], is_single: bool = False) -> "Signature":
        """`setting` is the dtypes, the device and autocast."""
        dtypes, device, autocast = setting
        return self._replace(dtypes=dtypes, device=device, autocast=autocast, is_single=is_single)

    def sizes_of(self, tensors: Sequence[Tensor]) -> Sizes | None:
        """None if these tensors have other axes."""
        sizes: dict[int, int] = {}
        for x, axes in zip(tensors, self.axes, strict=True):
            if x.dim() != len(axes):
                return None
            for length, (kind, n) in zip(x.shape, axes, strict=True):
                if kind == "graphs":
                    fits = sizes.setdefault(0, length // n) * n == length
                elif kind == "tokens":
                    fits = sizes.setdefault(1, length + n) == length + n
                else:
                    fits = length == n if kind == "fixed" else sizes.setdefault(n, length) > 1
                if not fits:
                    return None
        return tuple([sizes[index] for index in range(len(sizes))])


def _readings(shape: Sequence[int], graphs: int, tokens: int) -> list[Axes]:
    """The ways to read a shape, likeliest first. There are several when sizes coincide."""
    choices = []
    for place, length in enumerate(shape):
        options = [("fixed", length)]
        if length == graphs or (place == 0 and length % graphs == 0):
            options.insert(0, ("graphs", length // graphs))
        if length == tokens:
            options.insert(int(place == 0 and len(options) > 1), TOKENS)
        choices.append(options)
    found = itertools.product(*choices)
    valid = [axes for axes in found if count(axes, "graphs") <= 1 and count(axes, "tokens") <= 2]
    return sorted(valid, key=lambda axes: count(axes, "fixed"))[:6]


def layer_signatures(spec: TreeSpec, tensors: Sequence[Tensor]) -> list[Signature]:
    """The ways to read a call to a layer, likeliest first."""
    floats = [at for at, x in enumerate(tensors) if x.is_floating_point() and x.dim() == 3]
    if not floats:
        raise Unsupported("takes no hidden states as [graphs, tokens, width] or tokens first")
    found = []
    for lead in {tensors[at].shape: at for at in floats[::-1]}.values():
        shape = tensors[lead].shape
        for step in (1, -1):
            own = (*(GRAPHS, TOKENS)[::step], ("fixed", shape[2]))
            options = [_readings(x.shape, *shape[:2][::step]) for x in tensors]
            for at, x in enumerate(tensors):
                if isinstance(x, torch.nn.Parameter):
                    options[at] = [tuple(("fixed", length) for length in x.shape)]
                elif at in floats and x.shape == shape:
                    options[at] = [own, *options[at]]
            options[lead] = [own]
            for axes in itertools.islice(itertools.product(*options), 256):
                states = tuple(at for at in floats if axes[at] == own)
                fixed = sum(count(each, "fixed") for each in axes)
                found.append(((fixed, lead), Signature(spec, axes, states)))
    return list(dict.fromkeys(x for _, x in sorted(found, key=lambda entry: entry[0])))[:16]


def pair_signatures(spec: TreeSpec, tensors: Sequence[Tensor]) -> list[Signature]:
    """How to read a call whose tensors begin with graphs, and go on with nodes or pairs."""
    square = [x for x in tensors if x.dim() >= 3 and x.shape[1] == x.shape[2]]
    if not square:
        raise Unsupported("takes no tensor over pairs")
    # Node features are square too, when the nodes are as many as the columns.
    graphs, nodes = square[0].shape[0], min(x.shape[1] for x in square)
    free: list[int] = []

    def read(x: Tensor) -> Iterator[Axis]:
        is_leading = x.shape[:1] == (graphs,)
        for place, length in enumerate(x.shape):
            is_token = length in (nodes, nodes + 1) and place < 3 and length == x.shape[1 % x.dim()]
            is_leading &= place == 0 or is_token
            if is_leading:
                yield GRAPHS if place == 0 else NODES if length == nodes else TOKENS
            else:
                free.extend([length] * (length > 1))
                yield ("free", len(free) + 1) if length > 1 else ("fixed", length)

    axes = tuple(tuple(read(x)) for x in tensors)
    return [Signature(spec, axes, free=tuple(free))]


class Arrangement(NamedTuple):
    """How a tensor's elements, in row-major order, run over graphs, tokens and features.

    [graphs * heads, tokens, dim] has the factors graphs, heads, tokens and dim.
    """

    factors: Axes
    order: tuple[int, ...]
    """The factors' indices: the graphs, one or two token axes, and then the features."""

    @property
    def features(self) -> int:
        return math.prod(n for kind, n in self.factors if kind == "fixed")


def arrange(x: Tensor, factors: Axes, order: tuple[int, ...], sizes: Sizes) -> Tensor:
    """Returns [graphs, tokens, features] or [graphs, queries, keys, features]."""
    ordered = x.reshape(shape_at(factors, sizes)).permute(order)
    return ordered.flatten(len(factors) - count(factors, "fixed"))


def arrangement_of(coordinates: Sequence[Tensor], probe: Sizes) -> Arrangement | None:
    """Takes each element's graph and token, or its graph, query and key.

    Returns None unless the tensor holds every combination of them, in order.
    """
    total = coordinates[0].numel()
    axes = (GRAPHS, TOKENS, TOKENS)[: len(coordinates)]
    lengths, strides = shape_at(axes, probe), []
    for length, values in zip(lengths, coordinates, strict=True):
        flat = values.flatten()
        stride = int(flat.ne(0).byte().argmax()) if length > 1 else total
        if not stride or not flat.equal(torch.arange(total) // stride % length):
            return None
        strides.append(stride)
    factors: list[Axis] = []
    places = {}
    for rank in sorted(range(len(axes)), key=lambda rank: -strides[rank]):
        span = strides[rank] * lengths[rank]
        if total % span:
            return None
        factors += [("fixed", total // span)] * (total > span) + [axes[rank]]
        places[rank], total = len(factors) - 1, strides[rank]
    factors.append(("fixed", total))
    features = [place for place, axis in enumerate(factors) if axis[0] == "fixed"]
    return Arrangement(tuple(factors), (*(places[rank] for rank in range(len(axes))), *features))


def without_repeats(x: Tensor) -> Tensor:
    """Gives length 1 to each axis along which `x` is only expanded."""
    for place, stride in enumerate(x.stride()):
        if stride == 0 and x.shape[place] > 1:
            x = x.narrow(place, 0, 1)
    return x
