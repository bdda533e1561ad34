"""Proves that each pair's element of a traced result depends on that pair's inputs alone.

An element's label is a set of bits: the graphs, queries and keys whose inputs have reached it.
An operator without a rule gives each element of its result the bits of all its operands.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from .arguments import Unsupported
from .labels import ELEMENTWISE, MOVES, ON_AN_AXIS, ON_LAST_AXIS, Labels
from .signature import GRAPHS, NODES, TOKENS, Arrangement, Axes, Sizes, arrange, count, shape_at
from .tracing import Trace, evaluate, is_random, name_of, named_arguments, tensor_inputs, writes

# They may take a batch's size as an argument, and still treat every pair alike.
_SHAPING = MOVES | set("zeros ones empty new_zeros new_ones new_empty full new_full".split())


def _union(labels: Tensor, axes: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.bitwise_or.reduce(labels.numpy(), tuple(axes), keepdims=True))


def _padded(labels: Tensor, rank: int) -> Tensor:
    return labels[(..., *[None] * (rank - labels.dim()))]


def _own_bits(shape: Sequence[int], first_token: int) -> Tensor:
    """For [graphs], [graphs, tokens] or [graphs, queries, keys]."""
    firsts = (0, 8 + first_token, 16 + first_token)
    bits = [1 << (first + torch.arange(n)) for first, n in zip(firsts, shape, strict=False)]
    return functools.reduce(lambda a, b: a[..., None] | b, bits)


def _result_axes(formula: str, probe: Sizes) -> Axes:
    other = (5, 11, *(n + 1 for n in probe[2:]))
    axes = []
    for lengths in zip(evaluate(formula, probe), evaluate(formula, other), strict=True):
        options = ("fixed", lengths[0]), TOKENS, NODES, ("graphs", lengths[0] // probe[0])
        fitting = [
            x for x in options if (*shape_at((x,), probe), *shape_at((x,), other)) == lengths
        ]
        axes.append(fitting[0] if fitting else ("free", 0))
    varying = sorted(GRAPHS if x[0] == "graphs" else x for x in axes if x[0] != "fixed")
    if varying not in ([GRAPHS, TOKENS, TOKENS], [GRAPHS, NODES, NODES]):
        raise Unsupported("does not return a value per pair")
    return tuple(axes)


def _arrangement(axes: Axes) -> Arrangement:
    factors = [y for x in axes for y in ([GRAPHS, ("fixed", x[1])] if x[0] == "graphs" else [x])]
    kinds = ["graphs", "tokens", "fixed"]
    order = sorted(range(len(factors)), key=lambda at: kinds.index(factors[at][0]))
    return Arrangement(tuple(factors), tuple(order))


def _propagate(node: Any, labels: Labels, probe: Any) -> Tensor | None:
    """The labels of an operator's result, or None if it has no rule."""
    name, shape = name_of(node), node.meta["value"].shape
    given = [labels.of(x) for x in tensor_inputs(node)]
    named = named_arguments(node)
    if name in MOVES:
        return labels.moved(node, probe)
    if name in ("pad", "constant_pad_nd") and named.get("mode", "constant") == "constant":
        return torch.nn.functional.pad(given[0], named["pad"])
    if name == "copy":
        return labels.of(node.args[1])
    if name == "index_put" and len(node.args[1]) == 1 and given[-1].numel() == 1:
        mask = node.args[1][0]
        if mask.meta["value"].dtype is torch.bool:
            return given[0] | _padded(given[1], len(shape)) | given[-1]
    if (
        name in ELEMENTWISE | {"to", "to_copy", "type_as", "fill"}
        or torch.Tag.pointwise in node.target.tags
    ):
        return functools.reduce(operator.or_, given)
    if name == "embedding" and named.get("scale_grad_by_freq"):
        raise Unsupported("scales its gradients by how often an index occurs")
    is_lookup = name == "embedding" or (name == "index" and len(node.args[1]) == 1)
    if name == "one_hot" or (is_lookup and not given[0].any()):
        return _padded(given[-1], len(shape))
    if name in ("matmul", "bmm") and min(x.dim() for x in given) > 1:
        a, b = map(labels.of, node.args)
        return _union(a, [-1]) | _union(b, [-2])
    if not any(x.any() for x in given[1:]):
        if name in ON_LAST_AXIS and len(named.get("normalized_shape", [0])) == 1:
            return _union(given[0], [-1]).view(
                *shape[: given[0].dim() - 1], *[1] * (len(shape) >= given[0].dim())
            )
        if name in ON_AN_AXIS | {"all", "any", "prod", "cumsum"} and named.get("dim") not in (
            None,
            [],
        ):
            joined = _union(given[0], np.atleast_1d(named["dim"]).tolist())
            return joined if joined.dim() == len(shape) else joined.view(shape)
    return None


def pair_arrangement(trace: Trace, result: Node, nodes: list[Any]) -> tuple[Axes, Arrangement]:
    """The axes of `result`, which `nodes` compute. Raises `Unsupported` unless it is local."""
    probe, labels = trace.signature.probe, Labels()
    axes = _result_axes(result.meta["value"].formula, probe)
    node: Any
    for node, own in zip(trace.inputs[1:], trace.signature.axes, strict=False):
        if node in nodes and GRAPHS in own:
            if count(own, "tokens") == 1:
                raise Unsupported("reads features of nodes, not of pairs alone")
            x = labels.of(node)
            bits = _own_bits(x.shape[: 1 + count(own, "tokens")], int(NODES in own))
            x.copy_(_padded(bits, x.dim()))
    for node in nodes:
        if node.op != "call_function" or not node.meta.get("storages"):
            continue
        if is_random(node):
            raise Unsupported("draws random numbers for its pairs")
        is_shaping = node.meta["is_view"] or name_of(node) in _SHAPING
        is_shaping &= node in labels or name_of(node) not in ("slice", "narrow", "select")
        formulas = [x.args[0] for x in node.all_input_nodes if x.target is evaluate]
        if not is_shaping and any("sizes[0]" in x or "sizes[1]" in x for x in formulas):
            raise Unsupported("depends on the number of nodes or graphs, or on their order")
        if node.meta["is_view"] or not any(x in labels for x in tensor_inputs(node)):
            continue
        found = _propagate(node, labels, probe) if "value" in node.meta else None
        if found is None:
            everything = np.concatenate([labels.of(x).flatten() for x in tensor_inputs(node)])
            found = torch.tensor(np.bitwise_or.reduce(everything))
        for out in [node] if "value" in node.meta or writes(node) else node.users:
            labels.of(out).copy_(found.clone())
    arrangement = _arrangement(axes)
    found = arrange(labels.of(result), *arrangement, probe)
    if (found & ~_own_bits(found.shape[:3], int(NODES in axes))[..., None]).any():
        raise Unsupported("combines several pairs")
    if not (found >> 8).any():
        raise Unsupported("is no function of each pair")
    return axes, arrangement
