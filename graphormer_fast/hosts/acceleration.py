"""Switches a host's model to our kernels, and back."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from ..model import Graphormer
from ..ops.chooser import BACKENDS
from .example import isolated, without_hooks
from .known import HOSTS, known_example
from .replacement import Options, replacement_of, swap
from .selection import Selection

Model = TypeVar("Model", bound=nn.Module)


def _check_is_host(model: object) -> None:
    if isinstance(model, Graphormer):
        raise TypeError("a graphormer_fast.Graphormer is fast already; accelerate is for hosts'")
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a module that holds a Graphormer, not {type(model).__name__}")


def accelerate(
    model: Model, example: Callable[[], Any] | None = None, backend: str = "auto"
) -> Model:
    """Makes this instance run its attention layers in our kernels, in place, and returns it.

    `example` runs the model on one real batch. A known host needs none. The model computes what it
    did before, at every position, and only dropout draws other masks. A module that cannot be
    replaced keeps its own code; if that is all of them, the error says why. `explain` shows the
    outcome.
    """
    _check_is_host(model)
    if example is not None and not callable(example):
        raise TypeError(
            f"example must be a function like lambda: model(batch), not {type(example).__name__}"
        )
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    for x in model.parameters():
        if x.is_meta or nn.parameter.is_lazy(x):
            raise ValueError("cannot accelerate a model with meta or lazy weights; fill them first")
    before = {part: found for part in model.modules() if (found := replacement_of(part))}
    # The backend may be for a device that the model has yet to move to, so it is set last.
    options = Options(has_warned=True)
    try:
        with without_hooks(restore(model)), torch.inference_mode(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if example is None:
                with isolated(model):
                    example = known_example(model)
            if example is not None:
                Selection(model, example, options).run()
            elif not before:
                raise TypeError(
                    f"{type(model).__name__} is no Graphormer that we know (of transformers, "
                    f"{', '.join(host.name for host in HOSTS)}), or takes other batches; "
                    "pass example=lambda: model(batch)"
                )
    except BaseException:
        example = None
        raise
    finally:
        if example is None:
            for part in model.modules():
                swap(part, before.get(part))
    for replacement in filter(None, map(replacement_of, model.modules())):
        replacement.options.backend, replacement.options.has_warned = backend, False
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place, and returns the model."""
    _check_is_host(model)
    for part in model.modules():
        swap(part, None)
    return model
