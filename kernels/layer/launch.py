"""Launches a group of encoder layers: 8 kernels per layer forward, and 13 backward.

Two [tokens, width] tensors pass from step to step. `stream` is the residual stream, in the dtype of
the input. `operand` is the next matmul's input: normalised, and in the dtype of the matmuls.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import launch as attention
from ..pointwise import launch as pointwise
from ..pointwise.launch import NO_DROPOUT, Dropout
from .tensors import LayerOptions, LayerWeights, Saved, SavedLayer, new_matrices


def _parts(matrices: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    """Views of `new_matrices`: for each leading field of `LayerWeights`, one view per layer."""
    width = matrices[0].shape[2]
    weights, biases = (
        matrices[0].view(-1, width, width).unbind(),
        matrices[1].view(-1, width).unbind(),
    )
    thirds = [qkv_proj[part::3] for qkv_proj in (weights, biases) for part in range(3)]
    return thirds + [x.unbind() for x in matrices[2:]]


def _gather_matrices(layers: Sequence[LayerWeights], dtype: torch.dtype) -> list[Tensor]:
    """Concatenates q, k and v and casts the weights, for all layers at once."""
    casts = layers[0].q_proj_weight.dtype is not dtype
    if not casts and layers[0].q_proj_bias is not None:
        # Unlike the copy below, this needs no view for each weight.
        weights = torch.cat([x for layer in layers for x in layer[:3]])
        biases = torch.cat([x for layer in layers for x in layer[3:6]])
        return [weights.view(len(layers), -1, weights.shape[1]), biases.view(len(layers), -1)]
    matrices = new_matrices(layers, dtype, casts)
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    for places, field in zip(_parts(matrices), zip(*layers, strict=True), strict=False):
        if field[0] is not None:
            targets += places
            sources += field
    torch._foreach_copy_(targets, sources)
    return matrices


def _by_layer(layers: Sequence[LayerWeights], matrices: Sequence[Tensor]) -> list[Any]:
    """For each layer: qkv_proj's weight and bias, and the weights of out_proj, fc1 and fc2."""
    fields: list[Any] = [x.unbind() for x in matrices]
    if layers[0].q_proj_bias is None:
        fields[1] = [None] * len(layers)
    if len(fields) == 2:
        fields += zip(
            *[(x.out_proj_weight, x.fc1_weight, x.fc2_weight) for x in layers], strict=True
        )
    return list(zip(*fields, strict=True))


def _norms(layers: Sequence[LayerWeights], settings: LayerOptions) -> list[tuple[Any, Any, float]]:
    """The weight, bias and epsilon of the LayerNorm before the first layer and after each branch.
    Pre-norm has none at the end, and post-norm none at the start."""
    norms: list[tuple[Any, Any, float]] = []
    for layer in layers:
        norms.append((layer.attn_norm_weight, layer.attn_norm_bias, settings.attention_epsilon))
        norms.append((layer.ffn_norm_weight, layer.ffn_norm_bias, settings.ffn_epsilon))
    none = [(None, None, 0.0)]
    return norms + none if settings.pre_norm else none + norms


def _dropouts(seeds: Tensor | None, settings: LayerOptions, layers: int) -> list[list[Dropout]]:
    """Each layer's four dropouts, in the order in which they are applied."""
    if seeds is None:
        return [[NO_DROPOUT] * 4] * layers
    p = settings.dropout
    rates = (settings.attention_dropout, p, settings.activation_dropout, p)
    each = seeds.view(-1).unbind()
    return [
        [Dropout.of(each[first + place], p) if p else NO_DROPOUT for place, p in enumerate(rates)]
        for first in range(0, 4 * layers, 4)
    ]


def forward(
    x: Tensor,
    layers: Sequence[LayerWeights],
    pairs: attention.Pairs,
    rows: Tensor | None,
    seeds: Tensor | None,
    settings: LayerOptions,
    save: bool,
) -> tuple[Tensor, Saved]:
    """The last layer's output, [tokens or len(rows), width]. `seeds` is [layers, 4]."""
    dtype, heads, scale, pre, activation, _, _, p, _, _ = settings
    tokens, width = x.shape
    separate_operand = pre or dtype is not x.dtype
    norms, dropouts = _norms(layers, settings), _dropouts(seeds, settings, len(layers))
    matrices = _gather_matrices(layers, dtype)

    stream, operand = x, x
    entry: tuple[Tensor | None, Tensor | None] = None, None
    if separate_operand:
        operand = torch.empty_like(x, dtype=dtype)
        entry = pointwise.add_norm(x, None, None, *norms[0], NO_DROPOUT, True, x, operand, save)
    saved = Saved(matrices, operand if separate_operand else None, *entry, [])

    for depth, (qkv_proj, bias, out_proj, fc1, fc2) in enumerate(_by_layer(layers, matrices)):
        layer, is_last = layers[depth], depth == len(layers) - 1
        weights_drop, first_drop, hidden_drop, second_drop = dropouts[depth]
        qkv = F.linear(operand, qkv_proj, bias).view(tokens, 3, heads, width // heads)
        q, k, v = qkv.unbind(1)
        attended, stats = attention.forward(q, k, v, pairs, weights_drop.seed, p, scale, save)
        context = attended.view(tokens, width)
        if is_last and rows is not None:
            stream, context = stream.index_select(0, rows), context.index_select(0, rows)

        residual, stream = stream, torch.empty_like(stream)
        ffn_input = torch.empty_like(context) if separate_operand else None
        first = pointwise.add_norm(
            residual,
            F.linear(context, out_proj),
            layer.out_proj_bias,
            *norms[2 * depth + 1],
            first_drop,
            pre,
            stream,
            ffn_input,
            save,
        )
        ffn_input = stream if ffn_input is None else ffn_input
        fc1_out = F.linear(ffn_input, fc1)
        hidden = pointwise.activate(fc1_out, layer.fc1_bias, activation, hidden_drop)

        residual, stream = stream, torch.empty_like(stream)
        following = torch.empty_like(context) if separate_operand and not is_last else None
        second = pointwise.add_norm(
            residual,
            F.linear(hidden, fc2),
            layer.fc2_bias,
            *norms[2 * depth + 2],
            second_drop,
            pre,
            stream,
            following,
            save,
        )
        operand = stream if following is None else following
        if save:
            own: tuple[Any, ...] = (
                qkv,
                attended,
                stats,
                *first,
                ffn_input,
                fc1_out,
                hidden,
                *second,
            )
            saved.layers.append(SavedLayer._make((*own, None if is_last else operand)))
    return stream, saved


def backward(
    x: Tensor,
    layers: Sequence[LayerWeights],
    pairs: attention.Pairs,
    rows: Tensor | None,
    seeds: Tensor | None,
    settings: LayerOptions,
    saved: Saved,
    grad_stream: Tensor,
    needs: Sequence[LayerWeights],
    grad_bias: attention.BiasGradient | None,
) -> tuple[Tensor, list[LayerWeights]]:
    """The gradients of x and of the weights. Those that `needs` leaves out are uninitialised."""
    dtype, heads, scale, pre, activation, _, _, p, _, _ = settings
    (tokens, width), count = x.shape, len(layers)
    norms, dropouts = _norms(layers, settings), _dropouts(seeds, settings, count)
    operands = [x if saved.operand is None else saved.operand]
    operands += [own.next_operand for own in saved.layers]
    # The columns of `partials`: three vectors for each add_norm, and then each layer's fc1 bias.
    widths = [width] * (3 * len(norms)) + [layers[0].fc1_weight.shape[0]] * count
    partials = pointwise.new_partials(x, sum(widths))
    grad_matrices = new_matrices(layers, dtype, True)
    weights, grad_weights = _by_layer(layers, saved.matrices), _by_layer(layers, grad_matrices)

    def through_norm(
        index: int, grad: Any, dropout: Dropout, normalized: Any, inverse_std: Any
    ) -> tuple[Tensor, Tensor]:
        return pointwise.add_norm_backward(
            grad_stream,
            grad,
            norms[index][0],
            normalized,
            inverse_std,
            dropout,
            pre,
            dtype if index else x.dtype,
            partials,
            3 * width * index,
        )

    grad: Any = None
    for depth in reversed(range(count)):
        own, need = saved.layers[depth], needs[depth]
        qkv_proj, _, out_proj, fc1, fc2 = weights[depth]
        grad_qkv_proj, grad_qkv_bias, grad_out_proj, grad_fc1, grad_fc2 = grad_weights[depth]
        weights_drop, first_drop, hidden_drop, second_drop = dropouts[depth]
        selected = rows if depth == count - 1 else None

        grad_stream, grad = through_norm(
            2 * depth + 2, grad, second_drop, own.second_normalized, own.second_inverse_std
        )
        if need.fc2_weight:
            torch.mm(grad.t(), own.hidden, out=grad_fc2)
        grad = pointwise.activate_backward(
            own.fc1_out,
            layers[depth].fc1_bias,
            activation,
            hidden_drop,
            torch.mm(grad, fc2),
            partials,
            3 * width * len(norms) + depth * widths[-1],
        )
        if need.fc1_weight:
            torch.mm(grad.t(), own.ffn_input, out=grad_fc1)
        grad = torch.mm(grad, fc1)
        grad_stream, grad = through_norm(
            2 * depth + 1, grad, first_drop, own.first_normalized, own.first_inverse_std
        )
        if need.out_proj_weight:
            context = own.attended.view(tokens, width)
            context = context if selected is None else context.index_select(0, selected)
            torch.mm(grad.t(), context, out=grad_out_proj)
        grad = torch.mm(grad, out_proj)
        if selected is not None:
            grad_stream, grad = (
                y.new_zeros((tokens, width)).index_add_(0, selected, y) for y in (grad_stream, grad)
            )

        q, k, v = own.qkv.unbind(1)
        grad = attention.backward(
            q,
            k,
            v,
            pairs,
            weights_drop.seed,
            p,
            scale,
            own.attended,
            own.stats,
            grad.view(tokens, heads, width // heads),
            grad_bias,
        )
        grad = grad.view(tokens, 3 * width)
        if need.q_proj_weight or need.k_proj_weight or need.v_proj_weight:
            torch.mm(grad.t(), operands[depth], out=grad_qkv_proj)
        if need.q_proj_bias or need.k_proj_bias or need.v_proj_bias:
            torch.sum(grad, 0, out=grad_qkv_bias)
        grad = torch.mm(grad, qkv_proj)
    grad_x, _ = through_norm(0, grad, NO_DROPOUT, saved.normalized, saved.inverse_std)

    master = layers[0].q_proj_weight.dtype
    vectors = partials.sum(0).to(master).split_with_sizes(widths)
    biases, norm_weights, norm_biases = (vectors[part : 3 * len(norms) : 3] for part in range(3))
    if master is not dtype:
        computed = grad_matrices
        grad_matrices = [torch.empty_like(y, dtype=master) for y in computed]
        torch._foreach_copy_(grad_matrices, computed)
    fields = _parts(grad_matrices)
    fields += [biases[1::2], vectors[-count:], biases[2::2]]
    for first in (0, 1) if pre else (1, 2):
        fields += [norm_weights[first::2][:count], norm_biases[first::2][:count]]
    return grad_x, [LayerWeights(*layer) for layer in zip(*fields, strict=True)]
