"""Per-node fields that `collate` carries along as they are."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .graphs import GraphList, to_numpy


def to_tensor(value: Any, position: int, name: str) -> Tensor:
    """Arrays and tensors keep their dtype. Lists of floats get the default dtype, as in torch."""
    if value is None:
        raise ValueError(f"graph {position}: {name} is missing")
    if isinstance(value, Tensor):
        return value
    array = to_numpy(value, position, name)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"graph {position}: {name} must hold numbers, not {array.dtype}")
    typed = hasattr(value, "dtype") or (array.ndim and any(hasattr(row, "dtype") for row in value))
    is_list_of_floats = array.dtype == np.float64 and not typed
    tensor = torch.from_numpy(array.astype(array.dtype))
    return tensor.to(torch.get_default_dtype()) if is_list_of_floats else tensor


def join_node_field(graphs: GraphList, name: str) -> Tensor:
    """The field `name` of all graphs as one tensor, [nodes, ...]."""
    parts = [to_tensor(graph.get(name), g, name).cpu() for g, graph in enumerate(graphs.fields)]
    for position, (part, nodes) in enumerate(zip(parts, graphs.node_counts, strict=True)):
        if part.shape != (nodes, *parts[0].shape[1:]):
            raise ValueError(
                f"graph {position}: {name} has shape {list(part.shape)}, not "
                f"{[nodes, *parts[0].shape[1:]]}; it needs one row per node, alike in all graphs"
            )
    return torch.cat(parts)
