"""Turns a host's module into a program of ours, or finds the reason why that cannot be done.

The module runs on made-up tensors in another thread, with stand-ins for its weights and a random
generator of its own. So neither the module nor the process keeps a trace of it.
"""

import collections
import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..reference.compare import magnitude, relative_error
from .arguments import Unsupported, flatten, flatten_call, is_opaque, unflatten_call
from .signature import Signature, shape_at
from .state import Reads, Snapshot, package_of
from .tracing import Trace, aten
from .watching import MOVE_OUT, watch

_READS_VALUES = frozenset(
    "item tolist numpy __array__ __bool__ __int__ __float__ __index__".split()
)
_SEES_MORE = frozenset("data_ptr register_hook retain_grad __repr__ equal allclose".split())
_DRAWS_LIKE = {aten.rand_like: aten.uniform_, aten.randn_like: aten.normal_}

capturing = threading.local()
"""Its `probe` is set in a thread that captures. Replaced modules run their own code there."""


class Misread(Unsupported):
    """The module fails on made-up tensors, perhaps because their axes were misread."""


class PrivateRandomness(TorchDispatchMode):
    """Draws from generators of its own, and replaces each dropout mask by its mean."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = functools.cache(lambda device: torch.Generator(device).manual_seed(0))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler here

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, op.overloadpacket
        if op is aten.bernoulli_.float:
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        if op is aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if op is aten.native_dropout_backward.default:
            return args[0].clone()
        if torch.Tag.nondeterministic_seeded not in op.tags or "attention" in packet.__name__:
            return op(*args, **kwargs)
        if packet in _DRAWS_LIKE:
            packet, args, kwargs = _DRAWS_LIKE[packet], (torch.empty_like(*args, **kwargs),), {}
        like = next((x for x in args if isinstance(x, Tensor)), None)
        device = torch.device(kwargs.get("device") or getattr(like, "device", "cpu"))
        schemas = [getattr(packet, name)._schema for name in packet.overloads()]
        if any(x.name == "generator" for schema in schemas for x in schema.arguments):
            return packet(*args, **kwargs | {"generator": self._generator(device)})
        return op(*args, **kwargs)


class _Substitution(TorchFunctionMode):
    """Passes stand-ins in place of a module's tensors, and refuses code that reads values."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._stand_in = stand_in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS_VALUES:
            raise Unsupported("decides something in Python by a tensor's values", remedy=MOVE_OUT)
        if name in _SEES_MORE:
            raise Unsupported(f"calls {name} on a tensor", remedy=MOVE_OUT)
        if name == "__set__":
            raise Unsupported("assigns to an attribute of a tensor", remedy=MOVE_OUT)
        args, kwargs = tree_map_only(Tensor, self._stand_in, (args, kwargs or {}))
        return args[0].detach() if func == Tensor.data.__get__ else func(*args, **kwargs)  # type: ignore[attr-defined]


def _made_up(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros at a third of the places, so that a mask of either sense leaves each query a key."""
    places = sum(torch.arange(n).view(-1, *[1] * at) for at, n in enumerate(reversed(shape)))
    values = (
        torch.randn(shape, generator=torch.Generator())
        if dtype.is_floating_point
        else torch.ones(shape)
    )
    return (values * (places % 3 != 1)).to(dtype)


def _large(weight: Tensor) -> Tensor:
    """A fresh model's weights, such as its bias tables, are too small for a comparison to see."""
    if not weight.is_floating_point():
        return weight.clone()
    if weight.dim() > 1:
        return (torch.randn(weight.shape) * max(weight.shape[-1], 8) ** -0.5).to(weight)
    return (0.5 + torch.rand(weight.shape)).to(weight)


def made_up_call(signature: Signature) -> list[Tensor]:
    return [
        _made_up(shape_at(axes, signature.probe), dtype).to(signature.device)
        for axes, dtype in zip(signature.axes, signature.dtypes, strict=True)
    ]


class Probe:
    """One module and one reading of its call, which a program is built from and tested on."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], signature: Signature, fake_mode: Any
    ) -> None:
        """`fake_mode` is that of the call's tensors, if they have no values."""
        self.fake_mode = fake_mode
        self.module, self.forward, self.signature = module, forward, signature
        self.reads = Reads()
        self.stored: list[tuple[str, str]] = []
        """The parts and attributes in which the module leaves tensors, such as attention maps."""
        self._outputs: set[str] = set()
        self.leaves: Callable[..., Any] | None = None
        """If set, it runs in place of the replaced layers inside the module."""

    def _call(self, tensors: Sequence[Tensor], stand_in: Callable[[Tensor], Tensor]) -> list[Any]:
        """The result, and then the tensors that the module stores."""
        args, kwargs = unflatten_call(self.signature.spec, tensors)
        given = flatten_call(args, kwargs)
        parts = [(path, vars(x), dict(vars(x))) for path, x in self.module.named_modules()]
        try:
            with _Substitution(stand_in), torch.jit.optimized_execution(False):
                results = [self.forward(*args, **kwargs)]
        except Unsupported:
            raise
        except Exception as error:
            text = str(error).strip().partition("\n")[0]
            raise Misread(f"fails on a test batch with {type(error).__name__}: {text}") from error
        finally:
            stored = self._take_stored(parts)
        after = flatten_call(args, kwargs)
        if after[0] != given[0] or list(map(id, after[1])) != list(map(id, given[1])):
            raise Unsupported("stores something in an argument", remedy=MOVE_OUT)
        if is_opaque(flatten(results, [])):
            raise Unsupported("returns an object that cannot be rebuilt from its tensors")
        self.stored = list(stored)
        return [*results, *stored.values()]

    def _take_stored(self, parts: list[Any]) -> dict[tuple[str, str], Tensor]:
        """Takes back the tensors that were set as attributes which the code never reads."""
        stored, reads = {}, self.reads
        for path, now, before in parts if not reads.is_dynamic else ():
            for name in sorted(now.keys() & (self._outputs | reads.written) - reads.attributes):
                if isinstance(now[name], Tensor) and now[name] is not before.get(name):
                    stored[path, name] = now.pop(name)
                    now.update({name: before[name]} if name in before else {})
        return stored

    def trace(self, *others: Signature) -> list[Trace]:
        """Watches a run for the state that it reads, and then traces it. So too for `others`."""

        def copy_of_weight(x: Tensor) -> Tensor:
            return x.detach().clone() if any(x is weight for weight in state.tensors) else x

        signatures = self.signature, *others
        for signature in signatures:
            with self.fake_mode or contextlib.nullcontext(), PrivateRandomness():
                given = made_up_call(signature)
                with watch(self.module, self.reads) as state:
                    self._call(given, copy_of_weight)
        self._outputs = {name for _, name in self.stored}
        self.reads.written -= self._outputs  # they are results, and no part of the state
        self.weights = Snapshot(self.module, self.reads).tensors
        with _symbolic_builtins(self.reads):
            return [Trace(self.run_host, signature, self.weights) for signature in signatures]

    def run_host(self, *tensors: Tensor) -> Any:
        """The module's result for these arguments, followed by stand-ins for its weights."""
        count = len(self.signature.axes)
        stand_ins = dict(zip(map(id, self.weights), tensors[count:], strict=True))
        return self._call(tensors[:count], lambda x: stand_ins.get(id(x), x))

    def compare(self, ours: Callable[..., Any], theirs: Callable[..., Any]) -> None:
        """Both are called like `run_host`. Their tensors and gradients must agree."""
        if self.fake_mode:
            return
        with PrivateRandomness():
            tensors = made_up_call(self.signature) + [_large(x.detach()) for x in self.weights]
        leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
        runs: tuple[list[Any], ...] = [], []
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            for function, outputs in zip((ours, theirs), runs, strict=True):
                with PrivateRandomness():
                    flatten(function(*tensors), outputs)
            pairs = [(a, b) for a, b in zip(*runs, strict=True) if b.requires_grad]
            with PrivateRandomness():
                weights = [torch.randn_like(b) * b.isfinite() for _, b in pairs]
                found, expected = (
                    torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
                    for outputs in zip(*pairs, strict=True)
                )
                tolerance = max(1e-4, 30 * _matmul_error(leaves[0]))
        floor = 0.01 * max(magnitude(x.to_dense()) for x in expected)
        error = max(relative_error(a.nan_to_num(7), b.nan_to_num(7)) for a, b in pairs)
        if not error <= tolerance:
            raise Unsupported(f"differs from our version by {error:.1e} on a test batch")
        for a, b in zip(found, expected, strict=True):
            # Rounding may put a unit on the other side of ReLU's kink.
            error = relative_error(a.to_dense(), b.to_dense(), floor)
            if b.to_dense().isfinite().all() and not error <= max(0.02, 5 * tolerance):
                raise Unsupported(f"has gradients that differ from ours by {error:.1e}")


class _IntType(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, int | torch.SymInt)

    def __call__(cls, *args: Any) -> Any:
        return args[0] if args and isinstance(args[0], torch.SymInt) else int(*args)


_SYMBOLIC_BUILTINS = {
    "len": lambda x: x.shape[0] if isinstance(x, Tensor) and x.dim() else len(x),
    "int": _IntType("int", (int,), {}),
}


@contextlib.contextmanager
def _symbolic_builtins(reads: Reads) -> Iterator[None]:
    """Python's `len` and `int` would fix a size, so the host's code briefly gets others."""
    places = [
        (namespace, name)
        for namespace, names in reads.global_names.values()
        for name in (names & _SYMBOLIC_BUILTINS.keys()) - namespace.keys()
        if package_of(namespace.get("__name__")) != "torch"
    ]
    try:
        for namespace, name in places:
            namespace[name] = _SYMBOLIC_BUILTINS[name]
        yield
    finally:
        for namespace, name in places:
            namespace.pop(name, None)


def _matmul_error(like: Tensor) -> float:
    """The rounding error under the present dtype, autocast and TF32 settings."""
    x = torch.randn(64, 64).to(like)
    return relative_error(x @ x, x.cpu().double() @ x.cpu().double())


class Capture(NamedTuple):
    signature: Signature
    snapshot: Snapshot
    program: Any
    """A program, or the `Unsupported` that says why there is none."""


# Equal layers, and the layers of a model's copy, share one program.
_known: collections.deque[tuple[Any, Reads, list[Any], Any]] = collections.deque(maxlen=256)


def recall(module: nn.Module, build: Any, signature: Signature) -> Capture | None:
    """An earlier capture of any module whose state equals this one's."""
    for origin, reads, key, program in reversed(list(_known)):
        if origin == (build, type(module), signature):
            snapshot = Snapshot(module, reads)
            if snapshot.key == key:
                return Capture(signature, snapshot.compact(), program)
    return None


def capture(
    module: nn.Module, forward: Callable[..., Any], build: Any, signature: Signature, like: Tensor
) -> Capture:
    """`build` takes a `Probe` and returns a program. `like` is one of the call's tensors."""
    probe = Probe(module, forward, signature, getattr(like, "fake_mode", None))

    def run() -> Any:
        capturing.probe = probe
        if signature.autocast:  # the thread ends with the capture, so nothing needs resetting
            torch.set_autocast_enabled(signature.device.type, True)
            torch.set_autocast_dtype(signature.device.type, signature.autocast)
            torch.set_autocast_cache_enabled(False)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return build(probe)
        except Unsupported as reason:
            return reason.copy()

    # The caller's modes, default device, gradient settings and hooks are not in a new thread.
    with ThreadPoolExecutor(1) as pool:
        program = pool.submit(run).result()
    snapshot = Snapshot(module, probe.reads).compact()
    _known.append(((build, type(module), signature), probe.reads, snapshot.key, program))
    return Capture(signature, snapshot, program)
