"""`freeze`, for our own model and for accelerated hosts."""

from typing import Any

from torch import nn

from ..model import Graphormer
from .model import FrozenGraphormer
from .packing import PRECISIONS, format_for
from .weights import pack_model


def freeze(model: nn.Module, precision: str = "fp32") -> Any:
    """A copy of the model for inference on the CPU, which is called like the model.

    Takes a `Graphormer`, or a host after `accelerate`. The copy is in eval mode and has no
    gradients. `precision` is that of the layers' matmuls: "fp32", "bf16" or "int8".
    """
    if precision not in PRECISIONS:
        raise ValueError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    if isinstance(model, Graphormer):
        weights = pack_model(model, format_for(precision))
        return FrozenGraphormer(model.config, precision, weights)
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, FrozenGraphormer):
        raise TypeError(f"the model is frozen already, to {model.precision}")
    from .host_layers import freeze_host  # which imports all of `accelerate`

    return freeze_host(model, precision)
