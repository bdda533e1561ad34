"""Attention maps that a layer always returns, and that its caller seldom reads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class LazyMaps(Tensor):
    """The host's own forward computes them if they are used, or outlive the model's call."""

    _source: tuple[Callable[[], list[Tensor]], int] | None
    _value: Tensor

    @staticmethod
    def __new__(
        cls: Any, shape: Any, dtype: torch.dtype, device: torch.device, results: Any, at: int
    ) -> Any:
        """The maps are `results()[at]`."""
        maps = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        maps._source = results, at
        return maps

    def computed(self) -> Tensor:
        if self._source is not None:
            results, at = self._source
            self._value, self._source = results()[at], None
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.retain_grad, Tensor.register_hook):
            raise RuntimeError(
                "these attention maps were computed apart from the accelerated layer, so no "
                "gradient reaches them; call gf.restore(model) first"
            )
        args, kwargs = tree_map_only(cls, cls.computed, (tuple(args), kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            "an accelerated layer's attention maps cannot be passed to TorchScript or C++ code; "
            "call gf.restore(model) first"
        )
