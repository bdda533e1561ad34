"""The kernel of `fused.RUN`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels import launch, layers
from ...kernels.run import Kept, Parameters, Settings
from ..op import Kernel
from ..trials import TOKENS, Source
from .fused import RUN, Run


def _arguments(i: Run) -> tuple[Tensor, list[Parameters], launch.Pairs, Any, Any, Settings]:
    pairs = launch.prepare(i.layout, i.table)
    return i.x.contiguous(), i.by_layer(i.parameters), pairs, i.rows, i.seeds, i.settings


def _forward(i: Run, keep: bool) -> list[Tensor]:
    with torch.cuda.device_of(i.x):
        out, kept = layers.forward(*_arguments(i), keep)
    return [out, *kept.tensors()] if keep else [out]


def _backward(
    i: Run, outputs: Sequence[Any], d_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    x, members, pairs, rows, seeds, settings = _arguments(i)
    names = [f"parameters.{index}" for index in range(len(i.parameters))]
    wanted = i.by_layer([name in needs for name in names])
    kept = Kept.of(outputs[1:], x, members[0], i.settings)
    # A backward pass may be called under an autocast that the forward pass did not have.
    with torch.cuda.device_of(x), torch.autocast(x.device.type, enabled=False):
        d_bias = None
        if "table" in needs:
            d_bias = launch.BiasGradient(pairs, i.settings.dtype, len(members))
        d_x, gradients = layers.backward(
            x, members, pairs, rows, seeds, settings, kept, d_out.contiguous(), wanted, d_bias
        )
        found = {"x": d_x}
        if d_bias is not None:
            found["table"] = d_bias.result().to(i.table.dtype)
    present = [flag == "1" for flag in i.present]
    listed = [d for layer in gradients for d, exists in zip(layer, present, strict=True) if exists]
    return found | dict(zip(names, listed, strict=True))


KERNEL = Kernel(_forward, _backward)


def _thrice(i: Run, route: str) -> Tensor:
    """One layer as a run of two, and then alone: that takes every variant of the kernels."""
    both = i._replace(parameters=2 * i.parameters, rows=None)
    last = None if i.seeds is None else i.seeds[1:]
    return RUN(i._replace(x=RUN(both, route), seeds=last), route)


def trial(
    source: Source,
    dtype: torch.dtype,
    width: int,
    grad: bool,
    weights: torch.dtype,
    autocast: torch.dtype | None,
    hidden: int,
    heads: int,
    pre_norm: bool,
    activation: str,
    drops: str,
    biases: str,
    *pairs: Any,
) -> tuple[Any, Run]:
    """`drops` has a "1" for each rate of `Settings` in use, and `biases` for qkv, out, expand and
    contract."""

    def matrix(outputs: int, inputs: int) -> Tensor:
        return source.floats(outputs, inputs, dtype=weights, grad=grad, std=0.5 * inputs**-0.5)

    def vector(size: int = width, flag: str = "1") -> Tensor | None:
        return source.floats(size, dtype=weights, grad=grad) if flag == "1" else None

    layer = Parameters._make(
        [
            *[matrix(width, width) for _ in "qkv"],
            *[vector(width, biases[0]) for _ in "qkv"],
            matrix(width, width),
            matrix(hidden, width),
            matrix(width, hidden),
            *map(vector, (width, hidden, width), biases[1:]),
            *[vector() for _ in range(4)],
        ]
    )
    if activation == "relu" and layer.expand_bias is not None:
        # Far from the kink, where one rounding would change a gradient.
        layer.expand_bias.detach().sign_().mul_(6)
    rates = [0.25 * int(flag) for flag in drops]
    scale = (width // heads) ** -0.5
    settings = Settings(autocast or dtype, heads, scale, pre_norm, activation, 1e-5, 1e-5, *rates)
    x = source.floats(TOKENS, width, dtype=torch.float32 if autocast else dtype, grad=grad)
    rows, seeds = torch.arange(0, TOKENS, 2, device=x.device), source.seeds(any(rates), 2, 4)
    present = [parameter for parameter in layer if parameter is not None]
    return _thrice, Run(
        x, *source.pairs(heads, *pairs), rows, seeds, settings, layer.flags(), present
    )
