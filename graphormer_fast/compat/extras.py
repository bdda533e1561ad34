"""What forks add to the reference's batch: float features, and further fields. Internal."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.graphs import NODE_FIELDS, fields_of, first_field
from ..data.node_data import to_tensor

FloatFeatures: TypeAlias = Literal["offset", "raw"] | None


class AttributeBatch(dict[str, Any]):
    """A batch whose entries are attributes too, as microsoft/Graphormer's v1.0 branch reads it."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the batch has no {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "AttributeBatch":
        """Moves the tensors in place, as v1.0's does."""
        for name, value in self.items():
            if isinstance(value, Tensor):
                self[name] = value.to(device, non_blocking=non_blocking)
        return self


class Member(NamedTuple):
    """A graph of the batch. `position` is its place in the caller's list."""

    position: int
    item: Any
    nodes: int


def check_float_features(float_features: FloatFeatures) -> None:
    if float_features not in (None, "offset", "raw"):
        raise ValueError(f"float_features = {float_features!r} is not 'offset', 'raw' or None")


def field_of(item: Any, name: str) -> Any:
    """A field of a mapping, an object, a networkx graph or its nodes; None if there is none."""
    if isinstance(item, Mapping):
        return item.get(name)
    if hasattr(item, "adj") and hasattr(item, "graph") and not hasattr(item, "edge_index"):
        values = [value for _, value in item.nodes(data=name)]
        return item.graph.get(name) if any(value is None for value in values) else values
    return getattr(item, name, None)


def float_matrix(value: Any, position: int) -> Tensor:
    """Node features as floats: [nodes, columns]."""
    x = to_tensor(value, position, "x")
    if x.dim() not in (1, 2):
        raise ValueError(f"graph {position}: x has shape {list(x.shape)}, not [nodes, columns]")
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return x if x.dim() == 2 else x[:, None]


def split_floats(graph: Any, position: int) -> tuple[dict[str, Any], Tensor]:
    """The graph's fields with a placeholder for `x`, and the float features [nodes, columns]."""
    fields = dict(fields_of(graph, position))
    x = float_matrix(first_field(fields, NODE_FIELDS)[1], position)
    # The placeholder has the features' rows, so that they are checked against num_nodes.
    return fields | dict.fromkeys(NODE_FIELDS) | {"x": np.zeros((len(x), 1), np.int64)}, x


def pad_nodes(name: str, members: list[Member], tensors: list[Tensor]) -> Tensor:
    """Pads one [nodes, ...] tensor per graph with zeros, to [graphs, most nodes, ...]."""
    for member, tensor in zip(members, tensors, strict=True):
        if not tensor.dim() or len(tensor) != member.nodes:
            raise ValueError(
                f"graph {member.position}: {name} has shape {list(tensor.shape)}, not a row for "
                f"each of its {member.nodes} nodes"
            )
        if (tensor.shape[1:], tensor.dtype) != (tensors[0].shape[1:], tensors[0].dtype):
            raise ValueError(
                f"graph {member.position}: {name} has {_rows(tensor)}, but graph "
                f"{members[0].position}'s has {_rows(tensors[0])}"
            )
    return pad_sequence(tensors, batch_first=True)


def _rows(tensor: Tensor) -> str:
    return f"rows of shape {list(tensor.shape[1:])} in {tensor.dtype}"


def kept_fields(
    keep: Iterable[str], members: list[Member], taken: Collection[str]
) -> dict[str, Any]:
    """The fields named in `keep`, as padded tensors, or as tuples if they are strings."""
    if isinstance(keep, str):
        raise TypeError(f"keep is a list of names: keep=[{keep!r}]")
    fields: dict[str, Any] = {}
    for name in keep:
        if name in taken:
            raise ValueError(f"keep: the batch has its own {name!r}; give the field another name")
        values = {member.position: field_of(member.item, name) for member in members}
        if all(isinstance(value, str) for value in values.values()):
            fields[name] = tuple(values.values())
        else:
            tensors = [to_tensor(value, position, name) for position, value in values.items()]
            fields[name] = pad_nodes(name, members, tensors)
    return fields
