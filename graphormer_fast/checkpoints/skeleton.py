"""The model that a config describes, without its weights."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..config import GraphormerConfig


class _SkipInit(TorchFunctionMode):
    """Skips random initialisation. On meta tensors it would only import the compiler, slowly."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def skeleton(cls: Any, base: Any, config: GraphormerConfig) -> Any:
    """`cls(config)` on the meta device. `base` is the class `Graphormer`.

    A subclass with its own constructor is built on the CPU, since that may need real values.
    """
    if cls.__init__ is base.__init__:
        with torch.device("meta"), _SkipInit():
            return cls(config)
    with torch.random.fork_rng(devices=[]):
        return cls(config)
