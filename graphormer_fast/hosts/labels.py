"""An integer for each element of a traced graph's tensors, to follow where values come from."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from .signature import Sizes
from .tracing import evaluate

# Operators by how their result's elements depend on their operands'. Views need no entry, and
# torch tags most elementwise operators itself.
MOVES = frozenset("clone contiguous reshape flatten unsafe_view repeat cat stack flip roll".split())
ELEMENTWISE = frozenset("dropout masked_fill where gelu silu mish softplus elu leaky_relu".split())
ON_LAST_AXIS = frozenset("linear matmul layer_norm rms_norm".split())
ON_AN_AXIS = frozenset("mean sum var std amax amin linalg_vector_norm norm softmax glu".split())


class Labels:
    """Labels lie in storages as the elements do at the probe's sizes, so views share them."""

    def __init__(self) -> None:
        self._storages: dict[int, Tensor] = {}

    def __contains__(self, node: Any) -> bool:
        return isinstance(node, Node) and not self._storages.keys().isdisjoint(
            node.meta.get("storages", ())
        )

    def of(self, node: Node) -> Tensor:
        """A writable view, in the node's shape. Labels start as zeros."""
        value = node.meta["value"]
        if value.storage not in self._storages:
            self._storages[value.storage] = torch.zeros(value.storage_size, dtype=torch.int64)
        return self._storages[value.storage].as_strided(value.shape, value.strides, value.offset)

    def fill(self, node: Node, label: int) -> None:
        """Labels the node's whole storage."""
        self.of(node)
        self._storages[node.meta["value"].storage].fill_(label)

    def moved(self, node: Any, probe: Sizes) -> Tensor:
        """The labels of an operator that only copies elements."""

        def argument(x: Any) -> Any:
            return self.of(x) if "value" in x.meta else evaluate(x.args[0], probe)

        return node.target(*map_arg(node.args, argument), **node.kwargs)
