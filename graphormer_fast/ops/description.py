"""Describes a layer by its weights and options, read from our modules or from a host's.

A submodule is described only if skipping its `forward` changes nothing. Any other becomes an
`OpaqueModule`, which is called, so that hooks, wrappers and subclasses take effect.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as hooks

# Other subclasses, such as quantised or sharded tensors, have operators of their own.
PLAIN_TENSORS = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "linear": torch.positive,
}


class OpaqueModule(NamedTuple):
    """A part that the kernels cannot replace, and the reason why it has to be called."""

    module: Callable[..., Tensor]
    reason: str


class LinearWeights(NamedTuple):
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float


class EmbeddingWeights(NamedTuple):
    """An `nn.Embedding`: its [rows, width] weight and its padding index."""

    weight: Tensor
    padding: int
    """The row that gets no gradient, or -1."""


class SelfAttention(NamedTuple):
    q_proj: LinearWeights | OpaqueModule
    k_proj: LinearWeights | OpaqueModule
    v_proj: LinearWeights | OpaqueModule
    out_proj: LinearWeights | OpaqueModule
    dropout: float | OpaqueModule
    """The rate, or a module that is called on the attention weights, [pairs, heads]."""
    heads: int
    scale: float


class Layer(NamedTuple):
    """An encoder layer. Its dropout rates are those in effect, and so zero in eval mode."""

    attention: SelfAttention | OpaqueModule
    attn_norm: Norm | OpaqueModule
    fc1: LinearWeights | OpaqueModule
    activation: str | OpaqueModule
    activation_dropout: float | OpaqueModule
    fc2: LinearWeights | OpaqueModule
    ffn_norm: Norm | OpaqueModule
    dropout: float | OpaqueModule
    """The dropout on both branches, before they are added to the residual stream."""
    pre_norm: bool


def called_parts(description: Any) -> list[tuple[str, OpaqueModule]]:
    """Every `OpaqueModule` in a `Layer` or `SelfAttention`, with its dotted field name."""
    found = []
    for index, part in enumerate(description):
        if type(part) is OpaqueModule:
            found.append((type(description)._fields[index], part))
        elif type(part) is SelfAttention:
            found += [(f"attention.{inner}", entry) for inner, entry in called_parts(part)]
    return found


def name_within(owner: nn.Module, role: str, part: OpaqueModule) -> str:
    """The part's name among the submodules of `owner`, or `role` if it is not one of them."""
    return next((name for name, module in owner.named_modules() if module is part.module), role)


# For each class: its original forward, and the name and value of the function in F that it calls.
_KNOWN: dict[type, tuple[Any, str, Any]] = {}


def remember_forward(kind: type[nn.Module], function: str = "") -> None:
    """Records a class's original `forward` for `edit_of`. One that is patched already is not
    recorded, so its instances count as edited."""

    def unless_patched(found: Any, home: str) -> Any:
        return found if getattr(found, "__globals__", {}).get("__name__", home) == home else None

    forward = unless_patched(kind.forward, kind.__module__)
    _KNOWN[kind] = forward, function, unless_patched(vars(F).get(function), F.__name__)


for _kind, _function in {
    nn.Dropout: "dropout",
    nn.Embedding: "embedding",
    nn.GELU: "gelu",
    nn.Identity: "",
    nn.LayerNorm: "layer_norm",
    nn.Linear: "linear",
}.items():
    remember_forward(_kind, _function)


def hook_on(module: nn.Module) -> str | None:
    """Says whether a hook or an instance's own `forward` affects a call. None if neither does."""
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        return "has a hook"
    if (
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    ):
        return "is under a global hook"
    return "has a patched forward" if "forward" in module.__dict__ else None


def edit_of(module: Any, kind: type[nn.Module]) -> str | None:
    """Says how `module` differs from an unedited `kind`, or returns None. `kind` must have been
    passed to `remember_forward`."""
    if type(module) is not kind:
        return f"is a {type(module).__name__}, not a plain {kind.__name__}"
    forward, name, function = _KNOWN[kind]
    if kind.forward is not forward or kind.__call__ is not nn.Module.__call__:
        return f"runs a patched {kind.__name__}.forward"
    if name and getattr(F, name) is not function:
        return f"runs a patched torch.nn.functional.{name}"
    return hook_on(module)


def other_forward(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a call reaches another `forward` than the class's original. Hooks do not count."""
    return type(module).forward is not _KNOWN[kind][0] or "forward" in module.__dict__


def _obstacle(module: Any, kind: type[nn.Module], *names: str) -> str | None:
    """Like `edit_of`, but also checks that the named parameters are plain tensors. Only a
    linear layer's bias may be None."""
    if edit := edit_of(module, kind):
        return edit
    # Attribute access to a layer's parameters would take longer than computing a small molecule.
    parameters = module._parameters
    for name in names:
        x = parameters.get(name)
        if x is None:
            if not (kind is nn.Linear and name == "bias" and name in parameters):
                return f"has no parameter {name}"
        elif type(x) not in PLAIN_TENSORS or x.layout != torch.strided:
            return f"has a {name} that is not a plain, dense tensor"
    return None


def describe_linear(module: Any) -> LinearWeights | OpaqueModule:
    if reason := _obstacle(module, nn.Linear, "weight", "bias"):
        return OpaqueModule(module, reason)
    parameters = module._parameters
    return LinearWeights(parameters["weight"], parameters["bias"])


def describe_norm(module: Any) -> Norm | OpaqueModule:
    reason = _obstacle(module, nn.LayerNorm, "weight", "bias") or (
        len(module.normalized_shape) != 1 and "normalises several axes"
    )
    if reason:
        return OpaqueModule(module, reason)
    return Norm(module._parameters["weight"], module._parameters["bias"], module.eps)


def describe_embedding(module: Any) -> EmbeddingWeights | OpaqueModule:
    reason = (
        _obstacle(module, nn.Embedding, "weight")
        or (module.max_norm is not None and "has a max_norm")
        or ((module.sparse or module.scale_grad_by_freq) and "has a gradient of its own kind")
    )
    if reason:
        return OpaqueModule(module, reason)
    weight, padding = module._parameters["weight"], module.padding_idx
    return EmbeddingWeights(weight, -1 if padding is None else padding % weight.shape[0])


def describe_dropout(module: Any) -> float | OpaqueModule:
    """The dropout rate in effect. A float is taken as a rate already, and returned as it is."""
    if isinstance(module, float):
        return module
    if type(module) is nn.Identity:
        reason = edit_of(module, nn.Identity)
        return OpaqueModule(module, reason) if reason else 0.0
    reason = edit_of(module, nn.Dropout) or (None if 0 <= module.p <= 1 else "has no valid rate")
    return OpaqueModule(module, reason) if reason else float(module.p) if module.training else 0.0


def describe_activation(function: Any) -> str | OpaqueModule:
    """The function's key in `ACTIVATIONS`. A string is taken as a key already, and returned as it
    is."""
    if isinstance(function, str):
        return function
    if type(function) is nn.GELU:
        reason = edit_of(function, nn.GELU)
        name = "gelu" if function.approximate == "none" else "gelu_tanh"
        return OpaqueModule(function, reason) if reason else name
    if isinstance(function, functools.partial):  # a copy or a pickle is another object
        if function.func is F.gelu and function.keywords == {"approximate": "tanh"}:
            return "gelu_tanh"
    for name, known in ACTIVATIONS.items():
        if function is known:
            return name
    return OpaqueModule(function, "is not a function that the kernels know")


def describe_attention(
    *, q_proj: Any, k_proj: Any, v_proj: Any, out_proj: Any, dropout: Any, heads: int, scale: float
) -> SelfAttention:
    return SelfAttention(
        q_proj=describe_linear(q_proj),
        k_proj=describe_linear(k_proj),
        v_proj=describe_linear(v_proj),
        out_proj=describe_linear(out_proj),
        dropout=describe_dropout(dropout),
        heads=heads,
        scale=scale,
    )


def describe_layer(
    *,
    attention: SelfAttention | OpaqueModule,
    attn_norm: Any,
    fc1: Any,
    activation: Any,
    activation_dropout: Any,
    fc2: Any,
    ffn_norm: Any,
    dropout: Any,
    pre_norm: bool,
) -> Layer:
    """Describes a layer from its submodules, whatever names their owner gives them."""
    return Layer(
        attention=attention,
        attn_norm=describe_norm(attn_norm),
        fc1=describe_linear(fc1),
        activation=describe_activation(activation),
        activation_dropout=describe_dropout(activation_dropout),
        fc2=describe_linear(fc2),
        ffn_norm=describe_norm(ffn_norm),
        dropout=describe_dropout(dropout),
        pre_norm=bool(pre_norm),
    )
