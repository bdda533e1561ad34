"""`torch.compile` at its best: one graph, specialised for each batch's shape."""

from typing import Any

import torch

# A shape is compiled again for dropout, for gradients, and for the dtype of a layer's input.
_VARIANTS_PER_SHAPE = 8


def for_each_shape(function: Any, shapes: int) -> Any:
    config = torch._dynamo.config
    config.cache_size_limit = max(config.cache_size_limit, _VARIANTS_PER_SHAPE * shapes)
    config.accumulated_cache_size_limit = max(
        config.accumulated_cache_size_limit, config.cache_size_limit
    )
    return torch.compile(function, dynamic=False, fullgraph=True)
