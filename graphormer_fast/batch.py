"""Graphs packed end to end, with one relation id per pair of tokens."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _pytree as pytree

from .config import GraphormerConfig
from .layout import PairLayout
from .limits import CapacityLimits


@dataclass(eq=False, repr=False, init=False)
class GraphBatch:
    """What `collate` returns. A graph's tokens are its VNode, then its nodes in order."""

    layout: PairLayout
    vnode_tokens: Tensor
    """[graphs]: where each graph's VNode is."""
    node_tokens: Tensor
    """[nodes]: where each node is."""
    relation_distance: Tensor
    """[relations]: -1 for the VNode's relation, 510 for no path."""
    if TYPE_CHECKING:
        y: Tensor | None
        """[graphs, labels per graph], if the graphs have `y` or `labels`."""
        node_data: dict[str, Tensor]
        """The fields that `collate` was told to keep, each [nodes, ...]."""
    else:
        # Lightning's "bf16-true" rounds every float in `dataclasses.fields`, which omits InitVars.
        y: InitVar = None
        node_data: InitVar = None
    capacity: CapacityLimits | None
    """The capacity that the batch is padded to. All counts then include spare graphs and nodes."""
    graph_mask: Tensor | None
    """[graphs], with a capacity: False for the spare graphs of a short batch."""

    # Embedding rows: [nodes, columns], [nodes], [nodes] and [edge types, columns].
    node_rows: Tensor
    in_degree_rows: Tensor
    out_degree_rows: Tensor
    edge_rows: Tensor
    relation_edges: Tensor  # [relations, hops]: edge types
    signature: tuple[tuple[str, Any], ...]  # the config's fields that the rows depend on
    own_relations: int  # how many ids `with_relations` was given, or 0

    def __init__(
        self, *, sizes: Tensor | None = None, relation_ids: Tensor | None = None, **fields: Any
    ) -> None:
        """Takes the fields by name. `sizes` and `relation_ids`, if given, replace the layout.

        Older pickles hold those two instead of a layout, and names with a leading underscore.
        """
        self.node_data, self.own_relations, self.capacity, self.graph_mask = {}, 0, None, None
        for name, value in fields.items():
            setattr(self, name.lstrip("_"), value)
        if sizes is not None:
            if sum(sizes.tolist()) != self.num_tokens:
                raise ValueError(f"sizes do not add up to the batch's {self.num_tokens} tokens")
            ids = self.relation_ids if relation_ids is None else relation_ids
            self.layout = PairLayout.of(sizes, ids)
        elif relation_ids is not None:
            self.layout = self.layout.with_ids(relation_ids)

    @property
    def sizes(self) -> Tensor:
        """[graphs]: tokens per graph. Without a capacity, they stay on the CPU."""
        sizes = self.layout.sizes
        return sizes if self.capacity is None else sizes[: self.num_graphs]

    @property
    def relation_ids(self) -> Tensor:
        """[pairs], uint16 or int32: graph after graph, row-major over (nodes + 1)^2 pairs."""
        return self.layout.ids

    @property
    def pair_tokens(self) -> Tensor:
        """[2, pairs]: each pair's query and key among the tokens."""
        return self.layout.pair_tokens()

    @property
    def node_mask(self) -> Tensor:
        """[nodes]: False for a capacity's spare nodes, whose degree row is the padding."""
        return self.in_degree_rows != 0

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
        return self.own_relations or self.relation_distance.shape[0]

    @property
    def device(self) -> torch.device:
        return self.layout.ids.device

    def with_relations(self, ids: Tensor) -> "GraphBatch":
        """A batch for `attention` in which pair p reads row `ids[p]` of the table."""
        ids = torch.as_tensor(ids, device=self.device)
        if ids.is_floating_point() or ids.is_complex():
            raise TypeError(f"ids must be integers, not {ids.dtype}")
        if ids.shape != self.relation_ids.shape:
            raise ValueError(
                f"ids must be [pairs] = {list(self.relation_ids.shape)}, not {list(ids.shape)}"
            )
        ids = ids.long()
        least, most = map(int, ids.aminmax())
        if least < 0 or most >= 2**31:
            pair = int(ids.argmin() if least < 0 else ids.argmax())
            graph = int((self.sizes.square().cumsum(0) <= pair).sum())
            raise ValueError(f"graph {graph}: ids[{pair}] = {int(ids[pair])} is not 0 to 2^31 - 1")
        return self.with_layout(self.layout.with_ids(ids.int()), most + 1)

    def with_layout(self, layout: PairLayout, relations: int) -> "GraphBatch":
        """A batch with other relation ids, for which it knows no distances or paths."""
        return replace(
            self,
            layout=layout,
            own_relations=relations,
            relation_distance=self.relation_distance[:0],
            relation_edges=self.relation_edges[:0],
        )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "GraphBatch":
        target = torch.device(device)
        return self._move(lambda tensor: tensor.to(target, non_blocking=non_blocking))

    def pin_memory(self) -> "GraphBatch":
        return self._move(lambda tensor: tensor.pin_memory())

    def copy_(self, source: "GraphBatch", non_blocking: bool = False) -> "GraphBatch":
        """Refills this batch's tensors from a batch of the same capacity, on any device."""
        check_is_batch(source)
        if source.capacity != self.capacity:
            raise ValueError(f"a batch of {source.capacity} cannot refill one of {self.capacity}")
        # An older pickle has a shorter signature.
        if any(a != b for a, b in zip(source.signature, self.signature, strict=False)):
            raise ValueError("the two batches were collated with different configs")
        ours, theirs = self._tensors(), source._tensors()
        for name in sorted(ours.keys() | theirs.keys()):
            kinds = [_kind(tensors.get(name)) for tensors in (ours, theirs)]
            if kinds[0] != kinds[1]:
                hint = "" if self.capacity else "; collate both with one capacity"
                raise ValueError(f"{name} is {kinds[0]} here, but {kinds[1]} in the source{hint}")
        for name, tensor in ours.items():
            # A copy to the CPU must have arrived before anything reads it.
            tensor.copy_(theirs[name], non_blocking=non_blocking and not tensor.is_cpu)
        self.own_relations = source.own_relations
        return self

    def _tensors(self) -> dict[str, Tensor]:
        fields = vars(self) | self.layout._asdict()
        fields |= {f"node_data[{name!r}]": x for name, x in self.node_data.items()}
        return {name: x for name, x in fields.items() if isinstance(x, Tensor)}

    def _move(self, function: Callable[[Tensor], Tensor]) -> "GraphBatch":
        # Inductor makes no CUDA graph of a step that has an input on the CPU.
        stays = self.layout.sizes if self.capacity is None else None
        return pytree.tree_map(lambda x: x if x is stays else function(x), self)

    # transformers' Trainer calls `model(**batch)`, and treats the batch as a dict. The batch is no
    # `Mapping`, because other frameworks would rebuild that from its items.
    __iter__ = None

    def keys(self) -> tuple[str, ...]:
        return "batch", "labels", "return_dict"

    def __getitem__(self, name: str) -> Any:
        return {"batch": self, "labels": self.y, "return_dict": True}[name]

    def __contains__(self, name: object) -> bool:
        return self.get(name) is not None

    def get(self, name: Any, default: Any = None) -> Any:
        return self[name] if name in self.keys() else default

    def pop(self, name: str) -> Tensor | None:
        """Removes and returns "labels", as the Trainer does for a custom loss."""
        labels, self.y = {"labels": self.y}[name], None
        return labels

    def __len__(self) -> int:
        return self.num_graphs

    def __repr__(self) -> str:
        return (
            f"GraphBatch(graphs={self.num_graphs}, tokens={self.num_tokens}, "
            f"relations={self.num_relations}, device={self.device})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # As arrays, a batch crosses between processes in one message. As tensors, each field
        # would need a shared-memory file that its sender must outlive.
        return GraphBatch._from_arrays, (pytree.tree_map_only(Tensor, _to_array, vars(self)),)

    @staticmethod
    def _from_arrays(values: dict[str, Any]) -> "GraphBatch":
        return GraphBatch(**pytree.tree_map_only(np.ndarray, torch.from_numpy, values))


def _kind(x: Tensor | None) -> Any:
    return "missing" if x is None else (tuple(x.shape), x.dtype)


def _to_array(x: Tensor) -> Any:
    """The tensor as an array, unless NumPy would lose its class, device, gradient or dtype."""
    plain = type(x) is Tensor and x.is_cpu and not x.requires_grad and x.dtype != torch.bfloat16
    return x.numpy() if plain else x


def _flatten(batch: GraphBatch) -> tuple[list[Tensor], Any]:
    """Only tensors become pytree leaves. Every other value goes into the context."""
    fields = {name: getattr(batch, name) for name in GraphBatch.__dataclass_fields__}
    signature = fields.pop("signature")
    leaves, structure = pytree.tree_flatten(fields)
    others = tuple(... if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], (structure, others, signature)


def _flatten_with_keys(batch: GraphBatch) -> tuple[list[tuple[Any, Tensor]], Any]:
    tensors, context = _flatten(batch)
    return [(pytree.SequenceKey(index), x) for index, x in enumerate(tensors)], context


def _unflatten(tensors: Any, context: Any) -> GraphBatch:
    structure, others, signature = context
    remaining = iter(tensors)
    leaves = [next(remaining) if other is ... else other for other in others]
    return GraphBatch(**pytree.tree_unflatten(leaves, structure), signature=signature)


pytree.register_pytree_node(
    GraphBatch, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys
)
# An exported program of torch 2.6 looks for its inputs' classes in a second registry.
register_pytree_flatten_spec(GraphBatch, lambda batch, _: _flatten(batch)[0])


def check_is_batch(batch: object) -> None:
    if not isinstance(batch, GraphBatch):
        raise TypeError(f"expected the GraphBatch that collate returns, not {type(batch).__name__}")


def check_batch(batch: GraphBatch, config: GraphormerConfig, parameter: Tensor) -> None:
    """Refuses a batch that was made for another config, or lies on another device."""
    check_is_batch(batch)
    wanted = dict(config.signature)
    for name, made_with in batch.signature:
        if wanted[name] is not None and made_with != wanted[name]:
            raise ValueError(
                f"the batch was collated with {name} = {made_with!r}, but the model has "
                f"{wanted[name]!r}; collate with the model's config"
            )
    if batch.device != parameter.device:
        raise ValueError(
            f"the batch is on {batch.device}, but the model is on {parameter.device}; "
            "use batch.to(device)"
        )
