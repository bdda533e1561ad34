"""Every choice of a route, with its reason."""

import operator
import os
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .._native import C
from ..kernels.run import ACTIVATIONS, WIDEST
from ..layout import PairLayout
from ..limits import MAX_HEAD_DIM
from . import first_use
from .description import PLAIN_TENSORS, Affine, Called, Layer, Norm, called_parts

BACKENDS = ("auto", "cpu", "triton", "padded", "reference")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The lookups' gradient scans all tokens or relations in each program. Beyond this, torch's sorts.
MOST_LOOKUPS = 1 << 16

_CPU_ACTIVATIONS = ("gelu", "relu")
_warned: set[str] = set()
_warned_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Route(NamedTuple):
    name: str
    """A backend's kernel, "reference" for plain PyTorch, or for a layer "steps"."""
    reason: str = ""
    """Why no faster route is taken."""


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work, which see through no kernel."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_capturing() -> bool:
    """Whether a user's own CUDA graph records this call."""
    if torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        return False
    return torch.cuda.is_current_stream_capturing()


@torch.compiler.assume_constant_result  # torch 2.11 cannot trace the call
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


def autocast_dtype(device: str) -> torch.dtype | None:
    enabled = _has_autocast(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


@torch.compiler.assume_constant_result
def _obstacle(backend: str, device: str, dtype: torch.dtype) -> str:
    """Why these kernels cannot take such tensors."""
    if backend == "cpu" and device != "cpu":
        return f"the CPU kernels cannot take {device} tensors"
    if backend == "triton":
        if device != "cuda" and not (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
            return f"the Triton kernels cannot take {device} tensors"
        if missing := first_use.triton_obstacle():
            return missing
    return "" if dtype in KERNEL_DTYPES else f"the kernels cannot take {dtype}"


def choose(backend: str, x: Tensor, *others: Tensor | None) -> Route:
    """The kernels for these tensors. A named backend that cannot run is an error."""
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    if backend in ("padded", "reference"):
        return Route("reference", f'backend="{backend}" was asked for')
    device = x.device.type
    chosen = backend if backend != "auto" else "triton" if device == "cuda" else "cpu"
    obstacle = _obstacle(chosen, device, x.dtype)
    for tensor in (x, *others):
        if tensor is not None and type(tensor) not in PLAIN_TENSORS:
            obstacle = f"the kernels cannot take a {type(tensor).__name__}"
    if is_transformed():
        obstacle = "torch.func and forward-mode AD cannot see through the kernels"
    if obstacle and backend != "auto":
        raise ValueError(f'backend={backend!r} cannot run: {obstacle}; use backend="auto"')
    return Route("reference", obstacle) if obstacle else Route(chosen)


def pads_attention(backend: str, x: Tensor) -> bool:
    """Whether attention without a kernel of ours is SDPA, which has no forward-mode derivative."""
    return backend == "padded" or (backend == "auto" and not x.is_cpu and not is_transformed())


def ids_variant(layout: PairLayout | None) -> tuple[torch.dtype, bool]:
    return (torch.uint16, False) if layout is None else (layout.ids.dtype, layout.distinct)


@torch.compiler.assume_constant_result
def _linear_is_faster(inputs: int, outputs: int, format: str = "fp32") -> bool:
    return C.linear_is_faster(inputs, outputs, format)


def choose_linear(backend: str, x: Tensor, affine: Affine) -> Route:
    weight = affine.weight
    route = choose(backend, x)
    if route.name != "cpu":
        return Route("reference", route.reason)
    if autocast_dtype("cpu") or not (x.dtype is weight.dtype is torch.float32 and weight.is_cpu):
        return Route("reference", "the C++ product takes fp32 alone")
    outputs, inputs = map(operator.index, weight.shape)  # constants, also for the compiler
    if x.dim() != 2 or not x.shape[0] or not _linear_is_faster(inputs, outputs):
        return Route("reference", f"torch's own product is as fast for {inputs} x {outputs}")
    return route


def _checked(route: Route, backend: str, trial: str, operands: list[Tensor], *rest: Any) -> Route:
    """A trial begins with the first operand's dtype and width, and whether gradients are due."""
    x, grad = operands[0], torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    variant = (x.dtype, x.shape[-1], grad, *rest)
    return first_use.checked(route, backend, f"ops.{trial}", x.device, *variant)


def drops_in_torch(backend: str, route: Route, x: Tensor) -> bool:
    """Beside SDPA, masks need not be the kernels', whose hash is slow in plain PyTorch."""
    return route.name == "reference" and pads_attention(backend, x)


def choose_add_norm(
    backend: str, residual: Tensor, branch: Tensor, norm: Norm | None, drops: bool
) -> Route:
    if branch.shape != residual.shape or branch.dtype is torch.float64:
        return Route("reference", "the branch differs from the residual")
    route = choose(backend, residual, branch)
    if route.name != "triton":
        return route
    width, vectors = residual.shape[-1], () if norm is None else (norm.weight, norm.bias)
    if residual.dim() != 2 or width > WIDEST:
        return Route("reference", f"Triton's LayerNorm takes rows of up to {WIDEST} values")
    for x in vectors:
        if x.shape != (width,) or x.device != residual.device or x.dtype not in KERNEL_DTYPES:
            return Route("reference", "the norm differs in shape, dtype or device")
    operands = [residual, branch, *vectors]
    dtypes = [x.dtype for x in operands[1:]]
    return _checked(route, backend, "steps_triton:add_norm_trial", operands, drops, *dtypes)


def choose_gelu(backend: str, x: Tensor, drops: bool) -> Route:
    route = choose(backend, x)
    if route.name != "triton":
        return route
    if x.dim() != 2:
        return Route("reference", "Triton's GELU takes rows")
    return _checked(route, backend, "steps_triton:gelu_trial", [x], drops)


def choose_lookups(
    backend: str,
    kind: str,
    vnode: Tensor,
    lookups: list[Any],
    items: int,
    features: int,
    hop_weights: Tensor | None = None,
) -> Route:
    """For the "embedding" of so many tokens, or the "table" of so many relations.

    `vnode` is [1, width], and an atom or an edge has so many `features`.
    """
    route = choose(backend, vnode, hop_weights)
    if route.name != "triton":
        return Route("reference", route.reason)
    for part in lookups:
        if type(part) is Called:
            return Route("reference", f"a table {part.reason}")
        if (part.weight.shape[1:], vnode.shape[0]) != (vnode.shape[1:], 1):
            return Route("reference", "the tables differ in width")
    tables = [vnode, *[part.weight for part in lookups]]
    tables += [] if hop_weights is None else [hop_weights]
    for x in tables:
        if x.dtype is not vnode.dtype or x.device != vnode.device:
            return Route("reference", "the tables differ in dtype or device")
    if items > MOST_LOOKUPS and torch.is_grad_enabled():
        return Route("reference", f"our gradient's scan is meant for up to {MOST_LOOKUPS} rows")
    trial = f"encodings_triton:{kind}_trial"
    return _checked(route, backend, trial, tables, features, hop_weights is not None)


def _misfit(layer: Any, x: Tensor, activations: tuple[str, ...]) -> str:
    """Why a layer without called parts is not of the form that the whole-layer kernels have."""
    attention, width = layer.attention, x.shape[-1]
    if layer.activation not in activations:
        return f"the whole-layer kernels have no {layer.activation}"
    if isinstance(attention.scale, Tensor):
        return "attention's scale is a tensor"
    projections = (attention.q, attention.k, attention.v, attention.out)
    if any(affine.weight.shape != (width, width) for affine in projections):
        return "attention has another width than the layer"
    dtype, device = attention.q.weight.dtype, x.device
    for part in (*projections, layer.expand, layer.contract, layer.attention_norm, layer.ffn_norm):
        if part.weight.dtype is not dtype or part.weight.device != device:
            return "the weights differ in dtype or device"
    return ""


@torch.compiler.assume_constant_result
def _fp32_beats(dtype: torch.dtype, inputs: int, outputs: int) -> bool:
    """Whether the C++ layer beats torch's products in autocast's dtype. On x86 those are slower
    than fp32 without instructions of their own, and for a narrow layer the casts cost more."""
    if C.linear_is_narrow(inputs, outputs):
        return C.linear_is_faster(inputs, outputs)
    native = dtype is torch.bfloat16 and C.has_dot_instruction("bf16")
    return C.active_isa().startswith("avx") and not native


@torch.compiler.assume_constant_result
def _is_narrow(inputs: int, outputs: int) -> bool:
    return C.linear_is_narrow(inputs, outputs)


def is_narrow(layer: Any) -> bool:
    hidden, width = map(operator.index, layer.expand.weight.shape)
    return _is_narrow(width, hidden)


def cpu_layer_products(layer: Any) -> torch.dtype:
    hidden, width = map(operator.index, layer.expand.weight.shape)
    wanted = autocast_dtype("cpu") is torch.bfloat16
    return torch.bfloat16 if wanted and _linear_is_faster(width, hidden, "bf16") else torch.float32


def _cpu_layer_obstacle(layer: Any, x: Tensor, table: Tensor) -> str:
    weight = layer.expand.weight
    if not x.dtype is table.dtype is weight.dtype is torch.float32:
        return "the C++ layer takes fp32 alone"
    hidden, width = map(operator.index, weight.shape)
    if x.dim() != 2 or not x.shape[0] or width % C.PANEL or hidden % C.PANEL:
        return f"the C++ layer needs tokens, and widths that are multiples of {C.PANEL}"
    if half := autocast_dtype("cpu"):
        wins = cpu_layer_products(layer) is torch.bfloat16 or _fp32_beats(half, width, hidden)
        return "" if wins else f"torch's {half} products are faster"
    if _linear_is_faster(width, hidden):
        return ""
    return f"torch's own product is as fast for {width} x {hidden}"


def _triton_layer_obstacle(layer: Any, x: Tensor, table: Tensor) -> str:
    """The kernels trust shapes, so whatever torch would broadcast or refuse goes step by step."""
    q, k, v, out, _, heads, _ = layer.attention
    hidden, width = layer.expand.weight.shape[0], x.shape[-1]
    dtype, device = q.weight.dtype, x.device
    if width > WIDEST:
        return f"Triton's LayerNorm takes widths up to {WIDEST}"
    if dtype is not x.dtype and not (autocast_dtype(device.type) and dtype in KERNEL_DTYPES):
        return "the weights and the states differ in dtype"
    if not (q.bias is None) == (k.bias is None) == (v.bias is None):
        return "some of q, k and v have a bias, and some have none"
    first, second = layer.attention_norm, layer.ffn_norm
    vectors = (q.bias, k.bias, v.bias, out.bias, layer.contract.bias, *first[:2], *second[:2])
    for vector, size in [(layer.expand.bias, hidden), *[(vector, width) for vector in vectors]]:
        if vector is not None and not (
            vector.shape == (size,)
            and vector.dtype is dtype
            and vector.device == device
            and vector.is_contiguous()
        ):
            return "a bias or a norm differs in shape, dtype or device"
    fits = (
        x.dim() == 2
        and (layer.expand.weight.shape, layer.contract.weight.shape)
        == ((hidden, width), (width, hidden))
        and width % heads == 0
        and width // heads <= MAX_HEAD_DIM
        and table.device == device
        and table.dtype in KERNEL_DTYPES
    )
    return "" if fits else "the shapes or the table are not those of Triton's layer"


def _check_layer(
    route: Route, layer: Any, x: Tensor, table: Tensor, layout: PairLayout | None
) -> Route:
    attention, weight = layer.attention, layer.expand.weight
    rates = (attention.dropout, layer.dropout, layer.activation_dropout)
    affines = (attention.q, attention.out, layer.expand, layer.contract)
    return _checked(
        route,
        "auto",
        "layer.triton:trial",
        [x, table, *[affine.weight for affine in affines]],
        weight.dtype,
        autocast_dtype(weight.device.type),
        weight.shape[0],
        attention.heads,
        layer.pre_norm,
        layer.activation,
        "".join(["1" if p else "0" for p in rates]),
        "".join(["0" if affine.bias is None else "1" for affine in affines]),
        table.dtype,
        *ids_variant(layout),
        torch.is_grad_enabled() and table.requires_grad,
    )


def choose_layer(
    backend: str, layer: Layer, x: Tensor, table: Tensor, layout: PairLayout | None = None
) -> Route:
    """A backend's kernel for the whole layer, or "steps". Without a layout, for a usual one."""
    called = called_parts(layer)
    if called:
        return Route("steps", "; ".join(f"{name} {part.reason}" for name, part in called))
    route = choose(backend, x, table)
    reason = route.reason or _misfit(
        layer, x, ACTIVATIONS if route.name == "triton" else _CPU_ACTIVATIONS
    )
    if route.name == "cpu":
        reason = reason or _cpu_layer_obstacle(layer, x, table)
        if not reason and autocast_dtype("cpu"):
            products = "bf16" if cpu_layer_products(layer) is torch.bfloat16 else "fp32"
            return Route("cpu", f"products in {products}, all else in fp32")
    if route.name == "triton":
        reason = reason or _triton_layer_obstacle(layer, x, table)
        if not reason and backend == "auto":
            reason = _check_layer(route, layer, x, table, layout).reason
    return Route("steps", reason) if reason else route


@torch.compiler.assume_constant_result
def warn_once(message: str) -> bool:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=5)
    return True


def warn_of_edit(model: nn.Module, name: str, reason: str) -> None:
    """Once per model, however many of its parts are edited."""
    if not torch.compiler.is_compiling() and model not in _warned_models:
        _warned_models.add(model)
        warnings.warn(
            f"{name} {reason}, so it takes a slower route; gf.explain(model) lists the routes",
            stacklevel=2,
        )
