"""Runs the example without changing the model, and notes which modules do what."""

import collections
import contextlib
import copy
import random
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode

from .arguments import TreeSpec, flatten_call
from .capture import PrivateRandomness
from .state import Reads, Snapshot

_HOOKS = "_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks".split()


@contextlib.contextmanager
def without_hooks(model: nn.Module) -> Iterator[None]:
    """Sets the user's hooks aside, and puts the model into eval mode."""
    parts = [(part, part.training) for part in model.modules()]
    registries = [getattr(part, name) for part, _ in parts for name in _HOOKS]
    registries += [getattr(torch_module, f"_global{name}") for name in _HOOKS]
    hooks = [(registry, dict(registry)) for registry in registries if registry]
    try:
        for registry, _ in hooks:
            registry.clear()
        for part, _ in parts:
            part.training = False  # not by `eval`, which a host may override to do more
        yield
    finally:
        for registry, before in hooks:
            registry.update(before)
        for part, training in parts:
            part.training = training


@contextlib.contextmanager
def isolated(model: nn.Module) -> Iterator[None]:
    """Undoes what a run writes into the model and its gradients, and spares torch's generators."""
    state = Snapshot(model, Reads(is_dynamic=True))
    values = [(x, x.detach().clone()) for x in state.tensors if not isinstance(x, nn.Parameter)]
    gradients = [(x, x.grad) for x in model.parameters()]
    draws = random.getstate(), np.random.get_state()
    try:
        for x, _ in gradients:
            x.grad = None
        with PrivateRandomness():
            yield
    finally:
        state.restore()
        for tensor, before in values:
            if not tensor.is_meta and not tensor.equal(before):
                tensor.data.copy_(before)
        for x, gradient in gradients:
            x.grad = gradient
        # Python's and NumPy's generators can only be rewound, which would repeat others' draws.
        if threading.active_count() == 1:
            random.setstate(draws[0])
            np.random.set_state(draws[1])


@dataclass
class Observed:
    calls: dict[str, tuple[TreeSpec, list[Tensor]]] = field(default_factory=dict)
    """By module name, in the order of their first calls."""
    result_shapes: dict[str, list[torch.Size]] = field(default_factory=dict)
    chains: dict[tuple[str, ...], None] = field(default_factory=dict)
    """For each softmax, the modules that were running, from the outermost in."""
    softmaxes: collections.Counter[str] = field(default_factory=collections.Counter)
    """The most that one call of each module ran."""


class _Softmaxes(PrivateRandomness):
    """Reports each softmax over pairs, also one that is spelled out with `exp` after a matmul."""

    def __init__(self, report: Callable[[], None]) -> None:
        super().__init__()
        self._report, self._scores = report, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, out = op.overloadpacket.__name__, super().__torch_dispatch__(op, types, args, kwargs)
        is_fused = "scaled_dot_product" in name and "backward" not in name
        is_exp = name in ("exp", "exp_") and out.numel() == self._scores
        if is_fused or is_exp or (name in ("_softmax", "_safe_softmax") and out.dim() >= 3):
            self._report()
            self._scores = 0
        elif name in ("bmm", "baddbmm") and out.shape[1] == out.shape[2]:
            self._scores = out.numel()
        return out


class _NoFastPath(TorchFunctionMode):
    """Any mode keeps torch's own transformer modules off their opaque fast paths."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


def _copied(x: Any) -> Any:
    """Some hosts write into their batch, or store their states there."""
    if isinstance(x, tuple | list):
        return type(x)(*map(_copied, x)) if hasattr(x, "_fields") else type(x)(map(_copied, x))
    if hasattr(x, "clone"):  # a tensor, or a batch of PyG
        return x.clone()
    if isinstance(x, nn.Module) or not (isinstance(x, dict) or flatten_call([x], {})[1]):
        return x
    twin = copy.copy(x)
    fields = twin if isinstance(twin, dict) else vars(twin)
    fields.update({name: _copied(item) for name, item in fields.items()})
    return twin


def observe(model: nn.Module, example: Callable[[], Any], with_parts: bool = True) -> Observed:
    """Runs the example on copies of its batches. A hook keeps a part from being replaced, so
    `with_parts` is for the model as the host made it."""
    seen, names = Observed(), {part: name for name, part in model.named_modules()}
    running: list[list[Any]] = []

    def enter(part: nn.Module, args: Any, kwargs: Any) -> Any:
        call = None if running else _copied((args, kwargs))
        running.append([names[part], 0])
        seen.calls.setdefault(names[part], flatten_call(args, kwargs))
        return call

    def leave(part: nn.Module, args: Any, out: Any) -> None:
        name, count = running.pop()
        if with_parts:
            seen.result_shapes.setdefault(name, [x.shape for x in flatten_call([out], {})[1]])
        seen.softmaxes[name] = max(seen.softmaxes[name], count)

    def report() -> None:
        seen.chains[tuple(name for name, _ in running)] = None
        for entry in running:
            entry[1] += 1

    with isolated(model), contextlib.ExitStack() as hooks:
        for part in names if with_parts else [model]:
            if not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(leave, always_call=True))
        with torch.jit.optimized_execution(False), _NoFastPath(), _Softmaxes(report):
            example()
    seen.chains.pop((), None)
    return seen
