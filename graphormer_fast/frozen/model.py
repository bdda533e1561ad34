"""A frozen `Graphormer`, whose forward pass is one call into the C++ extension."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._native import C
from ..batch import GraphBatch, check_batch
from ..config import GraphormerConfig
from ..ops.arrays import array
from ..ops.chooser import Route, is_transformed
from .layers import NO_GRADIENTS, as_fields, check_input
from .packing import arithmetic
from .weights import Weights


class FrozenGraphormer(nn.Module):
    """What `freeze` makes of a `Graphormer`. Its results are fp32, and have no gradients."""

    def __init__(self, config: GraphormerConfig, precision: str, weights: Weights) -> None:
        super().__init__()
        self.config, self.precision, self.weights = config, precision, weights
        self.training = False
        self._native = C.FrozenModel(as_fields(weights))

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: x for name, x in super().__getstate__().items() if name != "_native"}
        return FrozenGraphormer, (self.config, self.precision, self.weights), state

    def forward(
        self, batch: GraphBatch, perturb: Tensor | None = None, *, pair_bias: Tensor | None = None
    ) -> Tensor:
        """The logits, [graphs, num_classes]. All methods take the same arguments as
        `Graphormer`'s."""
        return self._run("outputs", batch, perturb, pair_bias)

    def encode(
        self, batch: GraphBatch, perturb: Tensor | None = None, *, pair_bias: Tensor | None = None
    ) -> Tensor:
        """The last layer's states: [batch.num_tokens, width]."""
        return self._run("tokens", batch, perturb, pair_bias)

    def readout(
        self, batch: GraphBatch, perturb: Tensor | None = None, *, pair_bias: Tensor | None = None
    ) -> Tensor:
        """The VNodes' last states: [graphs, width]."""
        return self._run("vnodes", batch, perturb, pair_bias)

    def head(self, vnode_states: Tensor) -> Tensor:
        """[graphs, width] to [graphs, num_classes]."""
        if _is_compiling():
            return torch.compiler.disable(self.head)(vnode_states)
        check_input("vnode_states", vnode_states)
        out = self.weights.vnode.new_empty(len(vnode_states), self.weights.classes)
        self._native.head(array(vnode_states), out.numpy(), torch.get_num_threads())
        return out

    def _run(
        self, stage: str, batch: GraphBatch, perturb: Tensor | None, pair_bias: Tensor | None
    ) -> Tensor:
        if _is_compiling():
            return torch.compiler.disable(self._run)(stage, batch, perturb, pair_bias)
        vnode = self.weights.vnode
        check_batch(batch, self.config, vnode)
        if batch.own_relations:
            raise ValueError(
                "a batch from with_relations is for gf.attention; give the model the collated "
                "batch, and your own bias as pair_bias=your_table[ids]"
            )
        if perturb is not None:
            check_input("perturb", perturb)
        if pair_bias is not None:
            check_input("pair_bias", pair_bias)
        sizes, tokens = batch.layout.sizes.numpy(), batch.num_tokens
        out = vnode.new_empty(
            tokens if stage == "tokens" else len(sizes),
            self.weights.classes if stage == "outputs" else vnode.shape[0],
        )
        self._native.run(
            sizes=sizes,
            ids=batch.relation_ids.numpy(),
            tokens=tokens,
            node_tokens=batch.node_tokens.numpy(),
            node_rows=batch.node_rows.numpy(),
            in_degree_rows=batch.in_degree_rows.numpy(),
            out_degree_rows=batch.out_degree_rows.numpy(),
            relation_distance=batch.relation_distance.numpy(),
            relation_edges=batch.relation_edges.numpy(),
            edge_rows=batch.edge_rows.numpy(),
            perturb=array(perturb),
            pair_bias=array(pair_bias),
            stage=stage,
            out=out.numpy(),
            threads=torch.get_num_threads(),
        )
        # A capacity's spare tokens are graphs of their own, after the others.
        return out if stage == "tokens" or batch.capacity is None else out[: batch.num_graphs]

    def train(self, mode: bool = True) -> "FrozenGraphormer":
        if mode:
            raise RuntimeError(NO_GRADIENTS)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> "FrozenGraphormer":
        return self.train(requires_grad)

    def state_dict(self, *arguments: Any, **options: Any) -> NoReturn:
        raise RuntimeError(
            "a frozen model has no state dict; pickle it, or save the model that was frozen"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FrozenGraphormer":
        moved = fn(self.weights.vnode)
        if not moved.is_cpu or moved.dtype is not torch.float32:
            raise RuntimeError(
                f"a frozen model cannot become {moved.dtype} on {moved.device}: it runs on the "
                "CPU, in the precision that freeze was given"
            )
        return self

    def graphormer_fast_routes(self) -> list[tuple[str, Route]]:
        routes = [("embeddings and bias", Route("frozen, in fp32"))]
        for index, layer in enumerate(self.weights.layers):
            how = f"frozen to {self.precision}, {arithmetic(layer.qkv_proj.format)}"
            routes.append((f"layers.{index}", Route(how)))
        return [*routes, ("head", Route("frozen, in fp32"))]

    def extra_repr(self) -> str:
        layers, width = len(self.weights.layers), len(self.weights.vnode)
        return f"{layers} layers of {width}, precision={self.precision!r}"


def _is_compiling() -> bool:
    """Whether torch.compile is tracing, and must be told to skip the call. That is done only then,
    since `torch.compiler.disable` takes seconds to import. Any other tracer would record the result
    as a constant, and is refused."""
    if torch.compiler.is_dynamo_compiling():
        return True
    if torch._C._get_tracing_state() is not None or is_transformed():
        raise RuntimeError(
            "a frozen model cannot be traced or differentiated; use the model that was frozen"
        )
    return False
