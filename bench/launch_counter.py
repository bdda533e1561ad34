"""Counts what a call would launch on a GPU, from CPU tensors under TRITON_INTERPRET=1."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_KERNEL |= {"_lazy_clone", "_unsafe_view", "promote_types"}
# Operators that take more than one kernel or memset on CUDA, at their worst. A reduction may clear
# its counters first, an out-of-place update copies first, and a sort goes by radix.
_KERNELS = {
    **dict.fromkeys(("sum", "mean", "cumsum", "native_layer_norm_backward"), 2),
    **dict.fromkeys(("index_add", "index_copy", "index_put", "masked_fill", "constant_pad_nd"), 2),
    **dict.fromkeys(("select_backward", "slice_backward"), 2),
    **dict.fromkeys(("sort", "embedding_dense_backward", "_index_put_impl_"), 12),
}
# What one launch of torch's `multi_tensor_apply` holds.
_FOREACH_TENSORS, _FOREACH_BLOCKS, _FOREACH_BLOCK = 64, 320, 65536


def _kernels(name: str, arguments: tuple[Any, ...]) -> int:
    if not name.startswith("_foreach"):
        return _KERNELS.get(name, 1)
    launches, tensors, blocks = 1, 0, 0
    for tensor in arguments[0]:
        if tensors == _FOREACH_TENSORS or blocks == _FOREACH_BLOCKS:
            launches, tensors, blocks = launches + 1, 0, 0
        tensors, blocks = tensors + 1, blocks + math.ceil(tensor.numel() / _FOREACH_BLOCK)
        while blocks > _FOREACH_BLOCKS:
            launches, tensors, blocks = launches + 1, 1, blocks - _FOREACH_BLOCKS
    return launches


@dataclass
class Counts:
    """What a call launched, and where it synchronized, each by name."""

    launches: Counter[str] = field(default_factory=Counter)
    """Kernels, memsets and copies."""
    waits: Counter[str] = field(default_factory=Counter)
    """Synchronizations: the CPU waits until the device has caught up."""


def _reads_values(op: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether the CPU needs a value, as the result or for its shape."""
    if op.overloadpacket is torch.ops.aten.index:
        return any(x is not None and x.dtype is torch.bool for x in arguments[1])
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags))


class _Device(TorchDispatchMode):
    """Treats every tensor as a GPU's, except those made from Python's or NumPy's data."""

    def __init__(self) -> None:
        super().__init__()
        self.counts, self.on_cpu = Counts(), WeakIdKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == "graphormer_fast":
            raise RuntimeError(f"{name} would hide its launches from the count")
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # they arrive whole under inference_mode
                return op.decompose(*args, **kwargs)
        out, operands = op(*args, **kwargs), _tensors((args, kwargs))
        cpu_operands = [x for x in operands if x in self.on_cpu]
        if name == "lift_fresh" or (cpu_operands and len(cpu_operands) == len(operands)):
            self.on_cpu.update(dict.fromkeys(_tensors(out)))
            return out
        for x in cpu_operands:
            if x.dim():  # as from `torch.tensor(..., device=)`; a scalar is passed by value
                del self.on_cpu[x]
                self.copy("copy to the device", waits=True)
        if not op.is_view and name not in _NO_KERNEL:
            self.counts.launches[name] += _kernels(name, args)
        if _reads_values(op, args) and kwargs.get("output_size") is None:
            self.counts.waits[name] += 1
        return out

    def copy(self, name: str, waits: bool) -> None:
        self.counts.launches[name] += 1
        self.counts.waits.update([name] * waits)

    def methods(self) -> dict[str, Any]:
        """Replacements for the tensor methods whose transfers the dispatcher does not see."""
        to, tolist, cpu = Tensor.to, Tensor.tolist, Tensor.cpu

        def moved(x: Any, *args: Any, **kwargs: Any) -> Tensor:
            out = to(x, *args, **kwargs)
            device, _, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if device is not None and x in self.on_cpu:
                self.copy("copy to the device", waits=not non_blocking)
                out = out.view_as(out)
                del self.on_cpu[out]
            return out

        def fetched(x: Tensor) -> Tensor:
            if x not in self.on_cpu:
                self.copy("copy to the CPU", waits=True)
                x = cpu(x).view_as(x)
                self.on_cpu[x] = None
            return x

        return {
            "to": moved,
            "cpu": fetched,
            "tolist": lambda x: tolist(fetched(x)),
            "pin_memory": lambda x: x,
            "is_cpu": property(lambda x: x in self.on_cpu),
            "is_cuda": property(lambda x: x not in self.on_cpu),
        }


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def count_launches(call: Callable[[], Any]) -> Counts:
    """Counts what `call` launches. Triton's kernels do not run, so its result is meaningless."""
    from triton.runtime.jit import KernelInterface

    device, layer_norm, tensor = _Device(), torch.layer_norm, torch.tensor

    def from_data(*args: Any, **kwargs: Any) -> Tensor:
        """`torch.tensor`, which some callers hide from the dispatcher."""
        x = tensor(*args, **kwargs)
        device.on_cpu[x] = None
        return x

    def bind(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *_, **__: device.counts.launches.update([f"triton {kernel.fn.__name__}"])

    def as_on_cuda(x: Tensor, *rest: Any) -> Tensor:
        """Unlike the CPU's autocast, CUDA's casts a LayerNorm's input to fp32."""
        return layer_norm(x.float() if torch.is_autocast_enabled("cpu") else x, *rest)

    with (
        mock.patch.object(KernelInterface, "__getitem__", bind),
        mock.patch.object(torch, "layer_norm", as_on_cuda),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
        mock.patch.object(torch, "tensor", from_data),
        mock.patch.multiple(Tensor, **device.methods()),
        device,
    ):
        call()
    return device.counts
