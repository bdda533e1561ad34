"""Gives one instance of a host's module another `forward`, and finds the program for each call.

The instance gets a subclass of its class. A `forward` set on the instance would not survive
pickling, and DataParallel's replicas would all call the original.
"""

import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..ops.chooser import Route, autocast_dtype, is_transformed
from ..ops.description import PLAIN_TENSORS, hook_on
from .arguments import NoGain, TreeSpec, Unsupported
from .attention_matching import NOT_ATTENTION
from .capture import Capture, Misread, capture, capturing, recall
from .report import OWN_CODE, Status, is_within, summary
from .signature import Signature, Sizes
from .tracing import evaluate

FORMAT_VERSION = 3
"""Of pickles. `_migrations` reads the first two, which had no number."""
ATTRIBUTE = "_graphormer_fast"
_MOST_CAPTURES = 10
_is_off = contextvars.ContextVar("is_off", default=False)


@dataclass(eq=False)
class Options:
    """What all replaced modules of one model have in common."""

    backend: str = "auto"
    skipped: dict[str, str] = field(default_factory=dict)
    """By module name, why it was not replaced."""
    freezer: Any = None
    """In a frozen model, it makes what runs a layer in place of `run_layers`."""
    has_warned: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Options, (self.backend, self.skipped, self.freezer)


def is_in_backward() -> bool:
    """A forward pass there is the repeat of a checkpointed one."""
    return torch._C._current_graph_task_id() != -1


class Replacement:
    """Runs in place of a module's forward. Its programs are derived, and never stored."""

    roles: ClassVar[dict[str, type["Replacement"]]] = {}
    role: ClassVar[str]
    fewest_tokens = 1
    """With no more than these, an axis has length 1, for which no trace holds."""
    build: ClassVar[Any]
    """Makes a program of a `Probe`."""

    def __init_subclass__(cls) -> None:
        Replacement.roles[cls.role] = cls

    def __init__(self, options: Options, name: str, example: Signature | None = None) -> None:
        """`example` is how a layer has been called, for `explain` and `freeze`."""
        self.options, self.name, self.example = options, name, example
        self._captures: list[Capture] = []
        # A capture takes a second, so a module that changes at every step runs out of them.
        self._budget = float(_MOST_CAPTURES)

    def __reduce__(self) -> tuple[Any, ...]:
        example = self.example and tuple(self.example[:5])
        return load_replacement, (FORMAT_VERSION, self.role, self.options, self.name, example)

    def __call__(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """Returns what `forward(*args, **kwargs)`, the module's own, would."""
        raise NotImplementedError

    def while_capturing(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def signatures(self, spec: TreeSpec, tensors: Sequence[Tensor]) -> list[Signature]:
        """The ways to read a call, likeliest first."""
        raise NotImplementedError

    def status(self, module: nn.Module) -> Status | None:
        """What `explain` says of the module, if anything."""
        return None

    def fall_back(self, reason: Unsupported, forward: Any, args: Any, kwargs: Any) -> Any:
        """Runs the module's own code. It warns once per model, however many parts are edited."""
        if isinstance(reason, NoGain) and self.role == "layer":
            token = _is_off.set(True)  # the modules within it have nothing to gain either
            try:
                return forward(*args, **kwargs)
            finally:
                _is_off.reset(token)
        if not self.options.has_warned and not isinstance(reason, NoGain):
            self.options.has_warned = True
            text = f"{reason.about(self.name)}, so the host's slower code runs there"
            warnings.warn(f"{text}; gf.explain(model) lists the routes", stacklevel=2)
        return forward(*args, **kwargs)

    def lookup(
        self, module: nn.Module, spec: TreeSpec, tensors: list[Tensor]
    ) -> tuple[Any, list[Any]]:
        """The program for this call, and its inputs. Raises `Unsupported` if there is none."""
        setting = _setting(tensors)
        sizes: Any
        for found in self._captures:
            sizes = found.signature.spec == spec and _sizes(found, setting, tensors)
            if sizes and found.snapshot.module is module and found.snapshot.holds():
                break
        else:
            signatures = []
            for signature in self.signatures(spec, tensors):
                if (sizes := signature.sizes_of(tensors)) and sizes[1] > self.fewest_tokens:
                    signatures.append(signature.with_setting(setting, sizes[0] == 1))
            if not signatures:
                raise NoGain("is given graphs of one node")
            found = self.find(module, signatures, tensors[0])
            sizes = found.signature.sizes_of(tensors)
        program = found.program
        if isinstance(program, Unsupported):
            raise program.copy()
        if sizes[1] <= self.fewest_tokens:
            raise NoGain("is given graphs of one node")
        if not evaluate(program.condition, sizes):
            raise Unsupported(
                f"computes something else for {sizes[0]} graphs of {sizes[1]} tokens than for few"
            )
        return program, [sizes, *tensors, *found.snapshot.tensors, *program.constants]

    def find(
        self, module: nn.Module, signatures: list[Signature], like: Tensor, is_free: bool = False
    ) -> Capture:
        """Captures the module as it is now, with the first signature that works."""
        for name, part in module.named_modules():
            if part is not module and (hook := hook_on(part)):
                raise Unsupported(hook, name)
        self._budget += 0.002 * (not is_in_backward())
        if self._budget < 1 and not is_free:
            raise Unsupported("reads Python state or arguments that change too often")
        attempts: list[Capture] = []
        for signature in signatures:
            known = recall(module, self.build, signature)
            self._budget -= 0 if is_free or attempts else 0.1 if known else 1
            found = known or capture(module, own_forward(module), self.build, signature, like)
            attempts.append(found)
            if not isinstance(found.program, Unsupported) or not _may_be_misread(found):
                break
        else:
            found = min(attempts, key=_may_be_misread)
        weights = set(map(id, module.parameters()))  # old ones must not be kept alive
        older = [x for x in self._captures if weights <= set(map(id, x.snapshot.tensors))]
        self._captures = [found, *older][:_MOST_CAPTURES]
        if found.signature.states and not isinstance(found.program, Unsupported):
            self.example = self.example or found.signature
        return found


def _may_be_misread(refused: Capture) -> int:
    """With graphs and tokens mistaken for each other, attention looks like something else."""
    return 2 if isinstance(refused.program, Misread) else NOT_ATTENTION in str(refused.program)


def _setting(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """A signature's dtypes, device and autocast."""
    if is_transformed():
        raise Unsupported("runs under torch.func or forward-mode AD")
    device = tensors[0].device if tensors else torch.device("cpu")
    for x in tensors:
        if type(x) not in PLAIN_TENSORS or x.layout != torch.strided or x.is_nested:
            raise Unsupported(f"is given a {type(x).__name__} that is no plain, dense tensor")
        if x.is_meta or not x.numel():
            raise NoGain("is given a tensor without values")
        device = device if x.is_cpu else x.device
    return tuple([x.dtype for x in tensors]), device, autocast_dtype(device.type)


def _sizes(found: Capture, setting: tuple[Any, ...], tensors: Sequence[Tensor]) -> Any:
    """The call's sizes, if this capture is the one for it."""
    signature = found.signature
    sizes: Sizes | None = signature.sizes_of(tensors) if signature[4:7] == setting else None
    if not sizes or signature.is_single != (sizes[0] == 1):
        return None
    if sizes[2:] == signature.free or isinstance(found.program, Unsupported):
        return sizes
    return evaluate(found.program.condition, (*signature.probe[:2], *sizes[2:])) and sizes


def load_replacement(version: int, role: str, options: Options, name: str, example: Any) -> Any:
    """Users' pickles name this function."""
    if version > FORMAT_VERSION:
        raise ValueError(f"the accelerated model has format {version}; upgrade graphormer_fast")
    return Replacement.roles[role](options, name, example and Signature(*example))


class _Accelerated:
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__() if hasattr(self, "__getstate__") else dict(vars(self))
        return new_module, (host_class(self),), state

    def graphormer_fast_routes(self: Any) -> Iterator[tuple[str, Route]]:
        parts: dict[str, Status] = {}
        own = replacement_of(self)
        for name, part in self.named_modules() if own else ():
            if not any(status.tier and is_within(name, outer) for outer, status in parts.items()):
                reason = own.options.skipped.get(".".join(filter(None, (own.name, name))))
                status = replacement_of(part) and replacement_of(part).status(part)
                if status and reason and not status.route.reason:
                    status = status._replace(route=Route(status.route.name, reason))
                if status or reason:
                    parts[name] = status or Status(Route(OWN_CODE, reason))
        return summary(parts)


@torch.compiler.assume_constant_result
def _is_dynamo_exporting() -> bool:
    """`torch.compiler.is_exporting` is missing from torch 2.6."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.export


def _is_exported() -> bool:
    """An exported graph is for other runtimes, which know the host's operators but not ours."""
    if torch.compiler.is_dynamo_compiling():
        return _is_dynamo_exporting()
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _replace(module: Any, host: type[nn.Module], args: Any, kwargs: Any) -> Any:
    if _is_off.get():
        return host.forward(module, *args, **kwargs)
    replacement = module.__dict__[ATTRIBUTE]
    run = replacement.while_capturing if hasattr(capturing, "probe") else replacement
    return run(module, host.forward.__get__(module), args, kwargs)


@functools.cache
def _subclass(host: Any) -> Any:
    @functools.wraps(host.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # `type(model)(config)` makes an instance that was never accelerated.
        if _is_exported() or ATTRIBUTE not in self.__dict__:
            return host.forward(self, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(_replace)(self, host, args, kwargs)
        return _replace(self, host, args, kwargs)

    members = {"forward": forward, "__module__": host.__module__}
    return type(host)(host.__name__, (_Accelerated, host), members)


def new_module(host: Any) -> Any:
    """Users' pickles name this function."""
    return object.__new__(_subclass(host))


def host_class(module: object) -> Any:
    kind = type(module)
    return kind.__bases__[1] if kind.__bases__[0] is _Accelerated else kind


def own_forward(module: nn.Module) -> Callable[..., Any]:
    return host_class(module).forward.__get__(module)


def replacement_of(module: nn.Module) -> Any:
    return module.__dict__.get(ATTRIBUTE)


def swap(module: nn.Module, replacement: Replacement | None) -> None:
    """With None, the module gets its own class back."""
    if replacement is None:
        module.__dict__.pop(ATTRIBUTE, None)
        if host_class(module) is not type(module):
            module.__class__ = host_class(module)
    else:
        if not isinstance(module, _Accelerated):
            module.__class__ = _subclass(host_class(module))
        module.__dict__[ATTRIBUTE] = replacement
