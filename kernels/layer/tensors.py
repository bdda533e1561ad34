"""The weights, options and saved tensors of fused layers. This module does not import Triton."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LayerWeights(NamedTuple):
    """One layer's weights, or one value for each of them, such as its gradient.

    A linear layer's bias may be None.
    """

    q_proj_weight: Any
    k_proj_weight: Any
    v_proj_weight: Any
    q_proj_bias: Any
    k_proj_bias: Any
    v_proj_bias: Any
    out_proj_weight: Any
    fc1_weight: Any
    fc2_weight: Any
    out_proj_bias: Any
    fc1_bias: Any
    fc2_bias: Any
    attn_norm_weight: Any
    attn_norm_bias: Any
    ffn_norm_weight: Any
    ffn_norm_bias: Any

    def flags(self) -> str:
        """A character per field: "1" if it is present, and "0" if it is None."""
        return "".join(["0" if x is None else "1" for x in self])


class LayerOptions(NamedTuple):
    """What all layers of a fused group have in common."""

    dtype: torch.dtype
    """Dtype of the matmuls."""
    heads: int
    scale: float
    pre_norm: bool
    activation: str
    attention_epsilon: float
    ffn_epsilon: float
    attention_dropout: float
    dropout: float
    activation_dropout: float


class SavedLayer(NamedTuple):
    """What one layer saves for the backward pass.

    `first_*` and `second_*` belong to the LayerNorms that follow attention and the feed-forward
    block. With pre-norm those are `ffn_norm` and the next layer's `attn_norm`. The last layer has
    no `next_operand`, and with pre-norm no second LayerNorm.
    """

    qkv: Tensor
    attended: Tensor
    stats: Any
    first_normalized: Any
    first_inverse_std: Any
    ffn_input: Tensor
    fc1_out: Tensor
    hidden: Tensor
    second_normalized: Any = None
    second_inverse_std: Any = None
    next_operand: Any = None


class Saved(NamedTuple):
    """What a group saves for the backward pass. A field is None if it is unused or is an input."""

    matrices: list[Tensor]
    operand: Tensor | None
    normalized: Tensor | None
    inverse_std: Tensor | None
    layers: list[SavedLayer]

    def tensors(self) -> list[Tensor]:
        found = [*self.matrices, *self[1:4], *(x for layer in self.layers for x in layer)]
        return [x for x in found if x is not None]

    @staticmethod
    def of(
        tensors: Sequence[Tensor], x: Tensor, first: LayerWeights, settings: LayerOptions
    ) -> "Saved":
        """Rebuilds the structure from the flat list that `tensors` returns."""
        unread: Iterator[Any] = iter(tensors)
        matrices = [
            next(unread) for _ in range(2 if first.q_proj_weight.dtype is settings.dtype else 5)
        ]
        pre = settings.pre_norm
        present = (pre or settings.dtype is not x.dtype, pre, pre)
        operand, normalized, inverse_std = (
            next(unread) if is_saved else None for is_saved in present
        )
        rest, size = list(unread), len(SavedLayer._fields)
        layers = [SavedLayer(*rest[start : start + size]) for start in range(0, len(rest), size)]
        return Saved(matrices, operand, normalized, inverse_std, layers)

    @staticmethod
    def empty(
        x: Tensor, layers: Sequence[LayerWeights], settings: LayerOptions, rows: int
    ) -> "Saved":
        """Empty tensors like those that `launch.forward` saves, if the last layer computes `rows`
        rows."""
        (tokens, width), (dtype, heads), pre = x.shape, settings[:2], settings.pre_norm

        def new(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return x.new_empty(shape, dtype=dtype)

        def norm(count: int, present: bool) -> tuple[Any, Any]:
            exact = torch.float32
            found = new(count, width, dtype=exact), new(count, dtype=exact)
            return found if present else (None, None)

        def layer(count: int, is_last: bool) -> SavedLayer:
            hidden = layers[0].fc1_weight.shape[0]
            return SavedLayer(
                new(tokens, 3, heads, width // heads),
                new(tokens, heads, width // heads),
                new(tokens, 2, heads, dtype=torch.float32),
                *norm(count, True),
                new(count, width),
                new(count, hidden),
                new(count, hidden),
                *norm(count, not (pre and is_last)),
                None if is_last else new(count, width),
            )

        return Saved(
            new_matrices(layers, dtype, layers[0].q_proj_weight.dtype is not dtype),
            new(tokens, width) if pre or dtype is not x.dtype else None,
            *norm(tokens, pre),
            [*(layer(tokens, False) for _ in layers[1:]), layer(rows, True)],
        )


def new_matrices(layers: Sequence[LayerWeights], dtype: torch.dtype, whole: bool) -> list[Tensor]:
    """Empty [layers, ...] tensors for qkv_proj's weight and bias. With `whole`, also for the
    weights of out_proj, fc1 and fc2."""
    hidden, width = layers[0].fc1_weight.shape
    shapes = [(3 * width, width), (3 * width,)]
    shapes += [(width, width), (hidden, width), (width, hidden)] * whole
    return [
        layers[0].q_proj_weight.new_empty((len(layers), *shape), dtype=dtype) for shape in shapes
    ]
