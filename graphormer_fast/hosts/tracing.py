"""Traces a host's module with `make_fx`, once for all sizes, and cuts its graph into functions."""

import functools
import math
import re
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from .arguments import TreeSpec, Unsupported, flatten
from .signature import Signature, Sizes, shape_at

aten = torch.ops.aten
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SECOND_IS_TEMPLATE = frozenset("type_as expand_as view_as reshape_as to".split())
# `make_fx` keeps some of its state in globals.
_lock = threading.Lock()


class Value(NamedTuple):
    """Where a node's tensor lies at the probe's sizes."""

    storage: int
    storage_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    formula: str
    """The shape at any size, for `evaluate`."""


@functools.cache
def _compiled(formula: str) -> Callable[[Sizes], Any]:
    return eval(f"lambda sizes: {formula}", {"math": math, "torch": torch})


def evaluate(formula: str, sizes: Sizes) -> Any:
    """`formula` is one of torch's symbolic expressions, printed as Python in terms of `sizes`."""
    return _compiled(formula)(sizes)


def blank(formula: str, sizes: Sizes, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands for a tensor of which only the shape and type are used, as in `zeros_like`."""
    return torch.empty((), dtype=dtype, device=device).expand(evaluate(formula, sizes))


def name_of(node: Any) -> str:
    """The operator's name, the same for its in-place form."""
    return getattr(node.target, "__name__", "").partition(".")[0].strip("_")


def named_arguments(node: Any) -> dict[str, Any]:
    names = [argument.name for argument in node.target._schema.arguments]
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def writes(node: Any) -> bool:
    is_mutable = hasattr(node.target, "_schema") and node.target._schema.is_mutable
    return is_mutable and torch.Tag.inplace_view not in node.target.tags


def is_random(node: Any) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_seeded or "dropout" in name_of(node)


def tensor_inputs(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if x.meta.get("storages")]


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """SDPA, which gives zeros to a query without keys."""
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.transpose(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return torch.dropout(scores.softmax(-1).nan_to_num(), dropout_p, True).to(v.dtype) @ v


def _add_matmul(added: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else a @ b * alpha
    return product.add(added, alpha=beta) if beta else product


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    return NotImplemented if p and train else x


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.addmm.default: _add_matmul,
    aten.baddbmm.default: _add_matmul,
    aten.einsum.default: aten.einsum.default.decompose,
    aten.dropout.default: _dropout,
    aten.dropout_.default: _dropout,
}


class Trace:
    """The FX graph of `function(*tensors)`, for tensors of a signature and then the `weights`.

    The graph's inputs are the sizes, those tensors and `constants`. A tensor's node has a `Value`
    as its `meta["value"]`, and `meta["is_view"]` says whether it only points at older memory.
    """

    def __init__(
        self, function: Callable[..., Any], signature: Signature, weights: Sequence[Tensor]
    ) -> None:
        self.signature, self.result_spec = signature, TreeSpec()
        shapes = ShapeEnv(duck_shape=False)
        mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
        mode.cache_enabled = False  # with symbolic sizes, filling it takes as long as the trace
        template = torch.empty(()).expand(signature.probe)
        sizes: Any = mode.from_tensor(template, static_shapes=False).shape
        self._symbols = {str(size): f"sizes[{at}]" for at, size in enumerate(sizes)}
        with mode:
            given = [
                torch.empty(shape_at(axes, sizes), dtype=dtype, device=signature.device)
                for axes, dtype in zip(signature.axes, signature.dtypes, strict=True)
            ]
            given += [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in weights]

        def flat(*tensors: Tensor) -> list[Tensor]:
            results: list[Tensor] = []
            self.result_spec = flatten(function(*tensors), results)
            return results

        options = {"tracing_mode": "symbolic", "pre_dispatch": True, "_allow_non_fake_inputs": True}
        with _lock:
            module = make_fx(flat, _DECOMPOSITIONS, **options)(*given)  # type: ignore[arg-type]
        if any(size.node.expr.is_number for size in sizes[signature.is_single : 2]):
            raise Unsupported("turns the number of graphs or tokens into a Python number")
        self.graph = module.graph
        self.output: Any = list(self.graph.nodes)[-1]
        self.condition = (
            " and ".join({f"({self._print(x.expr)})": 0 for x in shapes.guards}) or "True"
        )
        """What the host's code assumed of the sizes, as in `if tokens < 100`."""
        self.constants: list[Tensor] = []
        self._normalize(module)
        self.inputs = [node for node in self.graph.nodes if node.op == "placeholder"]
        self.results: list[Node] = list(self.output.args[0])
        self._annotate()

    def _print(self, expression: Any) -> str:
        def symbol(match: re.Match[str]) -> str:
            if match[0] not in self._symbols:
                raise Unsupported("makes a tensor whose shape depends on another's values")
            return self._symbols[match[0]]

        return re.sub(r"\b(s|u|zu?f)\d+\b", symbol, PythonPrinter().doprint(expression))

    def _formula(self, shape: Iterable[Any]) -> str:
        parts = [self._print(n.node.expr) if isinstance(n, _SYMBOLIC) else str(n) for n in shape]
        return f"({''.join(f'{part}, ' for part in parts)})"

    def _normalize(self, module: GraphModule) -> None:
        """Makes sizes and constants inputs, so that a node depends only on values that it reads."""
        graph = self.graph
        with graph.inserting_before(next(iter(graph.nodes))):
            self.sizes = graph.placeholder("sizes")
        for node in list(graph.nodes):
            name, value = name_of(node), node.meta.get("val")
            if node.op == "get_attr":
                constant = node.meta["val"] = getattr(module, node.target)
                if type(constant) is FakeTensor or not isinstance(constant, Tensor):
                    raise Unsupported("computes something that torch cannot trace")
                node.op = "placeholder"
                self.constants.append(constant)
            elif isinstance(value, _SYMBOLIC):
                node.target, node.args = evaluate, (self._print(value.node.expr), self.sizes)
            elif name == "slice" and node.args[2:] == (0, sys.maxsize):  # as in x[:, :, 1:]
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
            elif name in ("enter_autocast", "exit_autocast", "set_grad_enabled"):
                if name == "set_grad_enabled" or self.signature.autocast or True in node.args[2:3]:
                    raise Unsupported("switches gradients or autocast on or off")
            elif name.startswith("new_") or name.endswith("_like") or name in _SECOND_IS_TEMPLATE:
                at = int(name in _SECOND_IS_TEMPLATE)
                like = node.args[at].meta["val"] if isinstance(node.args[at], Node) else None
                if isinstance(like, Tensor):
                    with graph.inserting_before(node):
                        where = self._formula(like.shape), self.sizes, like.dtype, like.device
                        node.update_arg(at, graph.call_function(blank, where))
                    with like.fake_mode if isinstance(like, FakeTensor) else torch.no_grad():
                        node.args[at].meta["val"] = torch.empty_like(like)

    def _annotate(self) -> None:
        def hint(n: Any) -> int:
            return n if isinstance(n, int) else evaluate(self._print(n.node.expr), probe)

        probe, seen = self.signature.probe, set[int]()
        for node in self.graph.nodes:
            value = node.meta.get("val") if node.op != "output" else None
            tensors = [x for x in _as_list(value) if isinstance(x, Tensor)]
            storages = node.meta["storages"] = {x.untyped_storage()._cdata for x in tensors}
            node.meta["is_view"] = storages <= seen and not writes(node)
            seen |= storages
            if isinstance(value, Tensor):
                node.meta["value"] = Value(
                    min(storages),
                    hint(value.untyped_storage().nbytes()) // value.element_size(),
                    tuple(map(hint, value.shape)),
                    tuple(map(hint, value.stride())),
                    hint(value.storage_offset()),
                    value.dtype,
                    self._formula(value.shape),
                )
        given = set().union(*(node.meta["storages"] for node in self.inputs))
        if any(writes(node) and node.meta["storages"] & given for node in self.graph.nodes):
            raise Unsupported("changes an argument, a weight or a buffer in place")

    def needed_for(self, wanted: Iterable[Node], skipped: Iterable[Node] = ()) -> list[Node]:
        """In order, the nodes that these depend on, with the writes to their memory."""
        needed, storages, skipped = set(wanted), set(), set(skipped)
        for node in wanted:
            storages |= node.meta.get("storages", set())
        for node in reversed(self.graph.nodes):
            if node in needed or (
                node not in skipped and writes(node) and node.meta["storages"] & storages
            ):
                needed.update([node, *node.all_input_nodes])
                storages.update(*(x.meta.get("storages", ()) for x in node.all_input_nodes))
        return [node for node in self.graph.nodes if node in needed]

    def function_for(self, wanted: Any, skipped: Iterable[Node] = ()) -> "Function":
        """Computes a nest of nodes from all of the graph's inputs."""
        leaves: list[Node] = []
        map_arg(wanted, leaves.append)
        graph, nodes = Graph(), self.needed_for(leaves, skipped)
        copies = {node: graph.placeholder(f"input_{at}") for at, node in enumerate(self.inputs)}
        for node in nodes:
            if node not in copies:
                args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
        graph.output(map_arg(wanted, copies.__getitem__))
        used = [at for at, node in enumerate(self.inputs) if at and node in nodes]
        module = compile_graph(graph)
        return Function(module.forward, module.code, used, any(map(is_random, nodes)))

    def number_of(self, x: Any) -> float | None:
        """The value of a Python number, or of a tensor that the host makes of one."""
        while isinstance(x, Node) and name_of(x) in ("lift_fresh_copy", "detach", "to"):
            x = x.args[0]
        if isinstance(x, Node) and name_of(x) in ("scalar_tensor", "full", "full_like", "new_full"):
            x = x.args[-1]
        elif isinstance(x, Node) and x in self.inputs[len(self.inputs) - len(self.constants) :]:
            x = x.meta["val"].tolist()
        return float(x) if isinstance(x, int | float) else None


class Function(NamedTuple):
    call: Callable[..., Any]
    code: str
    used: list[int]
    """The indices of the tensors that it reads, among the trace's inputs."""
    is_random: bool


def compile_graph(graph: Graph) -> GraphModule:
    return GraphModule({}, graph)


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]
