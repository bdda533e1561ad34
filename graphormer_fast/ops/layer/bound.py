"""Inference with one layer that is called again and again, as a host's layers are."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import C
from ...layout import PairLayout
from ..description import Layer
from .cpu import layer_fields
from .definition import LayerGroup
from .grouping import group_layers
from .route import choose_group
from .stack import run_layers


class BoundLayer:
    """Keeps the C++ layer's arguments between calls, since making them outlasts a small batch.

    They are views of the weights, so writes take effect. Weights that move are bound anew.
    A `describe` function must stand for one set of shapes.
    """

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._bound: tuple[Any, Any] = None, None

    def __call__(
        self,
        describe: Callable[[Sequence[Tensor]], Layer],
        weights: Sequence[Tensor],
        x: Tensor,
        table: Tensor,
        layout: PairLayout,
    ) -> Tensor:
        """`describe(weights)` is the layer. It maps [tokens, width] to [tokens, width]."""
        is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        is_plain &= x.is_cpu and x.dtype is table.dtype and not torch._C._len_torch_dispatch_stack()
        if is_plain and all(map(Tensor.is_contiguous, weights)):
            key = [describe, x.dtype, x.shape[1], *map(Tensor.data_ptr, weights)]
            if key != self._bound[0]:
                self._bound = key, self._bind(describe(weights), weights, x, table, layout)
            if fields := self._bound[1]:
                arrays = {"x": x, "table": table, "ids": layout.ids, "sizes": layout.sizes}
                fields = fields | {name: y.contiguous().numpy() for name, y in arrays.items()}
                fields["distinct"], out = layout.distinct, x.new_empty(x.shape)
                C.layer_forward(
                    layer=fields, out=out.numpy(), saved=None, threads=torch.get_num_threads()
                )
                return out
        return run_layers([describe(weights)], x, table, layout, self.backend)

    def _bind(
        self, layer: Any, weights: Sequence[Tensor], x: Tensor, table: Tensor, layout: PairLayout
    ) -> dict[str, Any] | None:
        (group,) = group_layers([layer])
        form: Any = group.form
        storages = {weight.untyped_storage() for weight in weights}
        is_live = all(
            y.is_contiguous() and y.untyped_storage() in storages for y in group.parameters
        )
        drops = layer.dropout or layer.activation_dropout or layer.attention.dropout
        if (
            drops
            or not is_live
            or choose_group(self.backend, group, x, table, layout).name != "cpu"
        ):
            return None
        inputs = LayerGroup(
            x, table, layout, None, None, form.options, form.present, group.parameters
        )
        return layer_fields(inputs, [])[0] | dict.fromkeys(("x", "table", "ids", "sizes"))
