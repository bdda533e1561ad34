"""An accelerated host, whose own code calls our packed layers one by one."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._native import C
from ..hosts.arguments import Unsupported
from ..hosts.edits import stamp
from ..hosts.layer import FastLayer
from ..hosts.replacement import replacement_of
from ..layout import PairLayout
from ..ops.arrays import array, empty
from .layers import NO_GRADIENTS, as_fields, check_input, pack_layer
from .packing import arithmetic, format_for


class _PackedLayer:
    """A host's copy is still a module of the host's class, whose weights a user can change."""

    def __init__(self, format: str) -> None:
        self._format = format
        self._packed: tuple[Any, Any] = None, None

    def __call__(
        self, describe: Any, weights: list[Tensor], x: Tensor, table: Tensor, layout: PairLayout
    ) -> Tensor:
        """`describe(weights)` is the layer. It maps [tokens, width] to [tokens, width]."""
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in weights):
            raise RuntimeError(NO_GRADIENTS)
        check_input("a layer's input", x)
        check_input("the bias", table)
        key, native = self._packed
        if key != [describe, *map(stamp, weights)]:
            layer = describe(weights)
            if layer.dropout or layer.activation_dropout or layer.attention.dropout:
                raise RuntimeError("a frozen model has no dropout; keep it in eval mode")
            native = C.FrozenLayer(as_fields(pack_layer(layer, self._format)))
            self._packed = [describe, *map(stamp, weights)], native
        out = empty(x)
        ids, sizes = layout.ids.contiguous().numpy(), layout.sizes.numpy()
        native.run(array(x), array(table), ids, sizes, out.numpy(), torch.get_num_threads())
        return out.to(x.dtype)


@dataclass(frozen=True)
class Freezer:
    """Users' pickles name this class."""

    precision: str

    def new_layer(self) -> _PackedLayer:
        return _PackedLayer(format_for(self.precision))

    def __str__(self) -> str:
        return f"frozen to {self.precision}, {arithmetic(format_for(self.precision))}"


def _has_graphormers_form(module: nn.Module) -> bool:
    layer = replacement_of(module)
    try:
        return isinstance(layer, FastLayer) and layer.program(module)[1] is not None
    except Unsupported:
        return False


@torch.inference_mode(False)
def freeze_host(model: nn.Module, precision: str) -> nn.Module:
    frozen = copy.deepcopy(model).cpu().eval().requires_grad_(False)
    if not any(map(_has_graphormers_form, frozen.modules())):
        raise TypeError(
            f"cannot freeze a {type(model).__name__}: it is no Graphormer, and gf.accelerate has "
            "found no layer of Graphormer's form in it; gf.explain(model) lists its parts"
        )
    for replacement in filter(None, map(replacement_of, frozen.modules())):
        replacement.options.freezer = Freezer(precision)
    return frozen
