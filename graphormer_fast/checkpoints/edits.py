"""The config and weights that rebuild a model as it is now, or the reason why none do.

The model is compared, module by module, with a twin that is built from the config, and a difference
is an error. A checkpoint cannot hold hooks, so with hooks both models run and must agree.
"""

import dataclasses
import functools
import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..config import ACTIVATIONS, GraphormerConfig
from ..data.collation import collate
from ..modules import activation_function
from . import WRAPPERS, without_wrappers
from .skeleton import skeleton

_STACK = r"encoder\.graph_encoder"
_LAYER = rf"{_STACK}\.layers\.\d+"
# Config fields that are updated if all their modules agree: the modules' paths, and a getter.
_FIELDS: dict[str, tuple[str, Any]] = {
    "num_hidden_layers": (rf"{_STACK}\.layers", len),
    "num_classes": (r"classifier\.classifier", lambda m: m.out_features),
    "ffn_embedding_dim": (rf"{_LAYER}\.fc1", lambda m: m.out_features),
    "activation_fn": (rf"encoder|{_LAYER}", lambda m: _activation_name(m.activation_fn)),
    "embed_scale": (_STACK, lambda m: m.embed_scale),
    "layerdrop": (_STACK, lambda m: m.layerdrop),
    "dropout": (rf"({_STACK}|{_LAYER})\.dropout_module", lambda m: m.p),
    "activation_dropout": (rf"{_LAYER}\.activation_dropout_module", lambda m: m.p),
    "attention_dropout": (rf"{_LAYER}\.self_attn\.dropout_module", lambda m: m.p),
}
# Attributes that change no prediction, or that only repeat a weight's shape.
_HARMLESS = {
    *("training", "backend", "gradient_checkpointing", "layerdrop", "p", "inplace"),
    *("padding_idx", "scale_grad_by_freq", "sparse", "in_features", "out_features"),
}
_ACTIVATION_MODULES = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Tanh: "tanh", nn.Identity: "linear"}


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"nothing was saved, since it would not load as this model: {reason}. "
        "Undo that, or keep the model with torch.save"
    )


def _activation_name(function: Any) -> Any:
    """The config's name for a function, or else the function."""
    if type(function) is nn.GELU:
        return "gelu" if function.approximate == "none" else "gelu_new"
    if type(function) is functools.partial and function.func is F.gelu and not function.args:
        return "gelu_new" if function.keywords.get("approximate") == "tanh" else "gelu"
    known = [name for name in ACTIVATIONS if function is activation_function(name)]
    known += ["relu"] if function is torch.relu else []
    return known[0] if known else _ACTIVATION_MODULES.get(type(function), function)


def _current_config(model: Any, modules: dict[str, Any]) -> GraphormerConfig:
    changes = {}
    for field, (pattern, read) in _FIELDS.items():
        try:
            values = [read(m) for path, m in modules.items() if re.fullmatch(pattern, path)]
        except (AttributeError, TypeError):
            continue  # a replaced module, which `_compare` reports
        old = getattr(model.config, field)
        old = _activation_name(activation_function(old)) if field == "activation_fn" else old
        plain = all(isinstance(value, str | int | float | None) for value in values)
        if plain and len(set(values)) == 1 and values[0] != old:
            changes[field] = values[0]
    depth = changes.get("num_hidden_layers", model.config.num_hidden_layers)
    changes["num_trans_layers_to_freeze"] = min(model.config.num_trans_layers_to_freeze, depth)
    try:
        return dataclasses.replace(model.config, **changes)
    except (TypeError, ValueError) as error:
        _refuse(str(error))


def _compare(path: str, module: Any, twin: nn.Module, config: GraphormerConfig) -> Iterator[str]:
    """Raises on a certain difference from the twin, and yields the ones that need a trial run."""
    kind: type[nn.Module] = parametrize.type_before_parametrizations(module)
    expected = type(twin)
    if path and kind.forward is not expected.forward:
        if isinstance(twin, nn.Dropout):
            yield f"the {kind.__name__} at {path}"
            return
        hint = " (merge adapters into the weights first)" if isinstance(twin, nn.Linear) else ""
        _refuse(f"{path} is a {kind.__module__}.{kind.__name__}, not a {expected.__name__}{hint}")
    if kind is not expected:
        yield f"the class {kind.__name__}"
    for name, value in vars(twin).items():
        if name.startswith("_") or name in _HARMLESS:
            continue
        found, where = getattr(module, name, None), f"{path}.{name}".lstrip(".")
        if name == "config":
            if found != config:
                yield where
        elif not expected.__module__.startswith(("torch.", "graphormer_fast.")):
            if not isinstance(found, str | int | float | None) or found != value:
                yield where
        elif isinstance(found, Tensor) or _activation_name(found) != _activation_name(value):
            _refuse(f"{where} is {found!r}, and a config would give {value!r}")


def _hooks(model: nn.Module) -> Iterator[str]:
    for path, module in model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks:
            yield f"a hook on {path or 'the model'}"
        wraps = any(hasattr(module, name) for name in WRAPPERS)
        if not wraps and any(callable(getattr(type(module), name, None)) for name in vars(module)):
            yield f"a replaced method of {path or 'the model'}"


def _weights(model: nn.Module, modules: dict[str, Any], twin: nn.Module) -> dict[str, Tensor]:
    """Read as attributes, so that a pruned or parametrized weight is the one that is in effect."""
    weights, stored = {}, {without_wrappers(key) for key in model.state_dict()}
    for key, expected in twin.state_dict().items():
        path, _, name = key.rpartition(".")
        value = getattr(modules[path], name, None)
        if type(value) not in (Tensor, nn.Parameter):
            _refuse(f"{key} is a {type(value).__name__}, not a plain tensor")
        assert value is not None
        if value.is_meta or value.layout != torch.strided or value.is_quantized:
            _refuse(f"{key} has no dense values")
        if value.shape != expected.shape:
            _refuse(f"{key} has shape {list(value.shape)}, not {list(expected.shape)}")
        if key not in stored:
            sources = (f"{key}_", f"{path}.parametrizations.{name}.")
            stored = {other for other in stored if not other.startswith(sources)}
        weights[key] = value.detach()
    if extra := sorted(stored - set(weights)):
        _refuse(f"a config has no place for {extra[0]}")
    return weights


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _run(model: Any, device: torch.device, suspects: str) -> list[Tensor]:
    ring = [[0, 1, 2, 3, 4, 1, 2, 3, 4, 0], [1, 2, 3, 4, 0, 0, 1, 2, 3, 4]]
    graphs = [
        {"node_feat": [0, 1, 0, 1, 1, 0], "edge_index": ring},
        {"node_feat": [1, 0], "edge_index": [[0, 1], [1, 0]]},
    ]
    try:
        batch = collate(graphs, model.config, featurization=model.config.featurization).to(device)
        with torch.autocast(device.type, enabled=False):
            return [model(batch).double(), model.encode(batch).double()]
    except Exception as error:
        _refuse(f"with {suspects}, a trial run failed ({type(error).__name__}: {error})")


def _tolerance(model: nn.Module, weight: Tensor) -> float:
    """The difference that rounding explains, since a module with a hook runs other kernels."""
    if hasattr(model, "_original_forward"):  # the accelerate library's autocast
        return 5e-2
    return max(6 * torch.finfo(weight.dtype).eps, 2e-5 if weight.is_cpu else 5e-3)  # TF32


def snapshot(model: Any, base: Any) -> tuple[GraphormerConfig, dict[str, Tensor]]:
    """The config and the state dict to save. `base` is the class `Graphormer`."""
    # A wrapped module comes after its wrapper, and takes its path.
    modules = {without_wrappers(path): m for path, m in model.named_modules(remove_duplicate=False)}
    config = _current_config(model, modules)
    cls = parametrize.type_before_parametrizations(model)
    try:
        inspect.signature(cls).bind(config)
    except TypeError:
        cls = base  # `from_pretrained` cannot build this subclass from a config alone
    twin = skeleton(cls, base, config)
    suspects = list(_hooks(model))
    for path, part in twin.named_modules(remove_duplicate=False):
        if path not in modules:
            _refuse(f"{path} is missing")
        suspects += _compare(path, modules[path], part, model.config)

    with _evaluating(model):
        weights = _weights(model, modules, twin)
        if not suspects:
            return config, weights
        named = " or ".join(suspects[:3]) + (" or others" if suspects[3:] else "")
        first = next(iter(weights.values()))
        expected = _run(model, first.device, named)
        # Read again, because pruning updates its weights in a forward hook.
        weights = _weights(model, modules, twin)
        twin.load_state_dict(weights, assign=True)
        twin.backend = model.backend
        found = _run(twin.to(first.device).eval(), first.device, named)
    for ours, theirs in zip(found, expected, strict=True):
        bound = _tolerance(model, first) * (1 + float(ours.nan_to_num().abs().max()))
        if ours.shape != theirs.shape or not ours.allclose(theirs, 0, bound, equal_nan=True):
            _refuse(f"{named} changes the results")
    return config, weights
