"""Graphs packed end to end, with one relation id per pair of tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .config import GraphormerConfig


@dataclass(frozen=True, eq=False, repr=False)
class GraphBatch:
    """What `collate` returns. A graph's tokens are its VNode, then its nodes in order."""

    sizes: Tensor
    """[graphs]: tokens per graph. Stays on the host, so that no launch waits for the device."""
    vnode_tokens: Tensor
    """[graphs]: where each graph's VNode is."""
    node_tokens: Tensor
    """[nodes]: where each node is."""
    relation_ids: Tensor
    """[pairs], uint16 or int32: graph after graph, row-major over (nodes + 1)^2 pairs."""
    relation_distance: Tensor
    """[relations]: -1 for the VNode's relation, 510 for no path."""
    y: Tensor | None
    """[graphs, labels per graph], if the graphs have `y` or `labels`."""

    # Embedding rows: [nodes, columns], [nodes], [nodes] and [edge types, columns].
    _node_rows: Tensor
    _in_degree_rows: Tensor
    _out_degree_rows: Tensor
    _edge_rows: Tensor
    _relation_edges: Tensor  # [relations, hops]: edge types
    _signature: tuple[tuple[str, Any], ...]

    @property
    def num_graphs(self) -> int:
        return self.vnode_tokens.shape[0]

    @property
    def num_nodes(self) -> int:
        return self.node_tokens.shape[0]

    @property
    def num_tokens(self) -> int:
        return self.num_graphs + self.num_nodes

    @property
    def num_relations(self) -> int:
        return self.relation_distance.shape[0]

    @property
    def device(self) -> torch.device:
        return self.relation_ids.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "GraphBatch":
        target = torch.device(device)
        return self._map(lambda tensor: tensor.to(target, non_blocking=non_blocking))

    def pin_memory(self) -> "GraphBatch":
        return self._map(lambda tensor: tensor.pin_memory())

    def __repr__(self) -> str:
        return (
            f"GraphBatch(graphs={self.num_graphs}, tokens={self.num_tokens}, "
            f"relations={self.num_relations}, device={self.device})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # As arrays, a batch crosses between processes in one message. As tensors, each field
        # would need a shared-memory file that its sender must outlive.
        on_host = self.device.type == "cpu"
        values = {
            name: value.numpy() if on_host and isinstance(value, Tensor) else value
            for name, value in vars(self).items()
        }
        return GraphBatch._from_arrays, (values,)

    @staticmethod
    def _from_arrays(values: dict[str, Any]) -> "GraphBatch":
        fields: dict[str, Any] = {
            name: torch.from_numpy(value) if hasattr(value, "__array_interface__") else value
            for name, value in values.items()
        }
        return GraphBatch(**fields)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "GraphBatch":
        moved: dict[str, Any] = {
            name: function(value)
            for name, value in vars(self).items()
            if isinstance(value, Tensor) and name != "sizes"
        }
        return replace(self, **moved)


def check_is_batch(batch: object) -> None:
    if not isinstance(batch, GraphBatch):
        raise TypeError(f"expected the GraphBatch that collate returns, not {type(batch).__name__}")


def check_batch(batch: GraphBatch, config: GraphormerConfig, parameter: Tensor) -> None:
    """Refuses a batch that was made for another config, or lies on another device."""
    check_is_batch(batch)
    for (name, made_with), (_, wanted) in zip(batch._signature, config._signature, strict=True):
        if made_with != wanted:
            raise ValueError(
                f"the batch was collated with {name} = {made_with!r}, but the model has "
                f"{wanted!r}; collate with the model's config"
            )
    if batch.device != parameter.device:
        raise ValueError(
            f"the batch is on {batch.device}, but the model is on {parameter.device}; "
            "use batch.to(device)"
        )
