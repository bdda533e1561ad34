"""Studies a host's layer once, and runs it on packed tokens at any size. Internal."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.attention.op import attend
from ..ops.chooser import autocast_dtype
from ..ops.description import Layer
from ..ops.layer.stack import run_layers
from . import axes as axes_
from .analysis import NOT_ATTENTION, analyse, computing_nodes, outline_of
from .axes import GRAPHS, PROBE, TOKENS, Axes, Axis, Extent
from .calls import Declined, Signature, take_apart
from .fusing import sketch_layer, with_weights
from .packing import Packing, pack_pairs
from .probing import (
    StandIn,
    Unfit,
    apart,
    compare,
    dropout_is_off,
    find_tensor,
    on_cpu,
    on_meta,
    with_large_weights,
)
from .program import Apply, Output, Program, Rows, Side
from .session import Call, remember
from .tracing import Node, Source, Trace, Value, replay, substitute


class Sample(NamedTuple):
    """A call at the probe's size."""

    signature: Signature
    axes: tuple[Axes, ...]
    states: tuple[int, ...]
    """The slots of the hidden states."""
    tensors: list[Tensor]

    @property
    def graph_first(self) -> bool:
        return self.axes[self.states[0]][0] == GRAPHS

    def extent_of(self, tensors: Sequence[Tensor]) -> Extent | None:
        """None if these tensors have other axes."""
        shape = tensors[self.states[0]].shape
        if len(shape) != 3:
            return None
        extent = Extent(*shape[:2]) if self.graph_first else Extent(shape[1], shape[0])
        for x, axes, probe in zip(tensors, self.axes, self.tensors, strict=True):
            is_alike = (
                x.is_floating_point() if probe.is_floating_point() else x.dtype is probe.dtype
            )
            if x.shape != axes_.shape_at(axes, extent) or not is_alike:
                return None
        return extent


def samples_of(signature: Signature, tensors: Sequence[Tensor]) -> list[Callable[[], Sample]]:
    """The ways to read a call, likeliest first."""
    floats = [slot for slot, x in enumerate(tensors) if x.is_floating_point() and x.dim() == 3]
    if not floats:
        raise Declined("takes no hidden states as [graphs, tokens, width] or tokens first")
    values = functools.cache(lambda slot: on_cpu(tensors[slot]))

    def sample(lead: int, extent: Extent, axes: tuple[Axes, ...]) -> Sample:
        states = tuple(slot for slot in floats if axes[slot] == axes[lead])
        probes = [
            torch.randn(axes_.shape_at(own, PROBE))
            if slot in states
            else axes_.resample(values(slot), own, extent)
            for slot, own in enumerate(axes)
        ]
        return Sample(signature, axes, states, probes)

    found = []
    for lead in {tensors[slot].shape: slot for slot in floats[::-1]}.values():
        first, second, width = tensors[lead].shape
        for extent, order in ((Extent(first, second), 1), (Extent(second, first), -1)):
            own = (*(GRAPHS, TOKENS)[::order], Axis("fixed", width))
            options = [axes_.readings(x.shape, extent) for x in tensors]
            for slot, x in enumerate(tensors):
                if isinstance(x, nn.Parameter):
                    options[slot] = options[slot][-1:]
                elif slot in floats and x.shape == tensors[lead].shape:
                    options[slot] = [own, *options[slot]]
            options[lead] = [own]
            for rank, axes in enumerate(axes_.joint_readings(options)):
                fixed = sum(axis.kind == "fixed" for each in axes for axis in each)
                found.append(((fixed, lead, rank), functools.partial(sample, lead, extent, axes)))
    return [make for _, make in sorted(found, key=lambda entry: entry[0])]


class Binding:
    """A trace at one size. It holds the operators for all that is not a hidden state."""

    def __init__(self, program: Program, trace: Trace, extent: Extent) -> None:
        self.trace, self.extent, self.nodes = trace, extent, computing_nodes(trace)
        is_alike = outline_of(trace) == program.outline and all(
            math.prod(self.nodes[at].results[0].shape) == extent[0] * extent[1] ** rank * features
            for at, (rank, features) in program.counts.items()
        )
        if not is_alike:
            raise Declined(
                f"computes something else for {extent.graphs} graphs of {extent.tokens} tokens "
                f"than for {PROBE.graphs} of {PROBE.tokens}"
            )
        others = [x for x in trace.results if not x.on_states]
        for step in program.steps.values():
            if isinstance(step, Apply):
                substitute((step.args, step.kwargs), Side, lambda x: others.append(self.value(x)))
        for_bias = [self.value(term.operand) for term in program.attend.terms if term.operand]
        sides = Trace([node for node in trace.nodes if not node.on_states])
        self.all_nodes, self.other_nodes = map(sides.needed_for, (others + for_bias, others))
        self.sources = self._sources(self.all_nodes, others + for_bias)
        bias_nodes = sides.needed_for(for_bias)
        self.bias_sources = [number for number, _ in self._sources(bias_nodes, for_bias)]
        self.bias_formula = self._formula(program, bias_nodes, for_bias)

    def value(self, side: Side) -> Value:
        return self.nodes[side.node].operands[side.operand]

    def _sources(self, nodes: list[Node], wanted: list[Value]) -> list[tuple[int, Source]]:
        used = {x.number for x in wanted} | {x.number for node in nodes for x in node.operands}
        return [(x.number, source) for x, source in self.trace.sources.items() if x.number in used]

    def _formula(self, program: Program, nodes: list[Node], wanted: list[Value]) -> str | None:
        """Equal for layers that make the same bias of the same tensors."""
        if any(node.is_random for node in nodes):
            return None
        numbers = {number: at for at, number in enumerate(self.bias_sources)}
        numbers |= {x.number: f"{at}.{x.offset}" for at, n in enumerate(nodes) for x in n.results}  # type: ignore[misc]
        calls = [(node.op, node.args, node.kwargs) for node in nodes]
        terms = [
            (t.kind, t.number, t.operand and t.operand.arrangement) for t in program.attend.terms
        ]
        named = substitute([calls, wanted], Value, lambda value: [numbers[value.number]])
        return repr((named, terms, self.extent, program.attend.heads))


class Plan:
    """For modules of one fingerprint, and calls of one signature and the same axes."""

    def __init__(self, module: nn.Module, sample: Sample) -> None:
        """Raises `Declined` unless the module is understood, and agrees with our version."""
        self.sample = sample
        twin = StandIn(module, with_large_weights)
        tensors = [x.clone() for x in sample.tensors]
        trace = twin.trace(sample.signature, tensors, sample.states)
        inputs = [(x, sample.graph_first) for x in trace.sources if x.on_states]
        constants = {x.number: _find(twin.module, tensors, s) for x, s in trace.sources.items()}
        replay([node for node in trace.nodes if not node.on_states], constants, tensors[0].device)
        self.program = analyse(trace, inputs, constants)
        self.bindings: dict[Hashable, Any] = {}
        self.sketch, self.not_fused = None, ""
        try:
            self.sketch = sketch_layer(self.program)
        except Declined as reason:
            self.not_fused = str(reason)

        binding = self.probe = Binding(self.program, trace, PROBE)
        compared = [at for at, kind in enumerate(self.program.outputs) if isinstance(kind, Output)]

        def ours() -> list[Tensor]:
            run = Run(self, binding, twin.module, tensors)
            outputs = run.outputs(run.pack(True, None), "auto")
            return [outputs[at] for at in compared]

        def theirs() -> list[Tensor]:
            outputs: list[Tensor] = []
            take_apart(twin.call(sample.signature, tensors), outputs)
            return [outputs[at] for at in compared]

        compare(ours, theirs, [*tensors, *twin.tensors.values()])

    @property
    def has_maps(self) -> bool:
        return "maps" in self.program.outputs

    @property
    def has_feed_forward(self) -> bool:
        """Whether anything follows attention but its projection."""
        steps = list(self.program.steps.values())
        after = steps[steps.index(self.program.attend) + 1 :]
        return (
            sum(step.name in ("linear", "matmul") for step in after if isinstance(step, Apply)) > 1
        )

    def bind(self, module: nn.Module, tensors: Sequence[Tensor], extent: Extent) -> Binding:
        """Each new size is traced on the meta device, since the host's code may depend on it."""

        def trace(blank: Callable[[Tensor], Tensor]) -> Binding:
            twin, sample = StandIn(module, blank), self.sample
            found = twin.trace(sample.signature, list(map(blank, tensors)), sample.states)
            return Binding(self.program, found, extent)

        def make() -> Binding:
            try:
                return apart(lambda: trace(on_meta))
            except Unfit:
                if not is_autocast:
                    raise
            # The meta device has no autocast to reconcile the dtypes.
            return apart(lambda: trace(lambda x: on_meta(x, is_fp32=True)))

        is_autocast = bool(autocast_dtype(tensors[0].device.type))
        key = extent, is_autocast, *[(x.stride(), x.dtype) for x in tensors]
        return remember(self.bindings, key, make)


def plan_for(module: nn.Module, candidates: Sequence[Callable[[], Sample]]) -> Plan:
    """Declines with the reason of the likeliest reading that the module can run at all."""
    reasons: list[Declined] = []
    for make in candidates:
        try:
            return Plan(module, make())
        except Declined as reason:
            reasons.append(reason)
        if sum(not isinstance(reason, Unfit) for reason in reasons) == 4:
            break
    # With graphs and tokens mistaken for each other, any attention looks like something else.
    raise min(reasons, key=lambda x: (isinstance(x, Unfit), NOT_ATTENTION in str(x)))


def _find(module: nn.Module, tensors: Sequence[Tensor], source: Source) -> Tensor:
    if isinstance(source, str):
        return find_tensor(module, source)
    return tensors[source] if isinstance(source, int) else source


class Run:
    """One call of a planned layer."""

    def __init__(
        self, plan: Plan, binding: Binding, module: nn.Module, tensors: Sequence[Tensor]
    ) -> None:
        self.plan, self.binding = plan, binding
        sample = plan.sample
        given = [tensors[slot] for slot in sample.states]
        self.states = given if sample.graph_first else [x.transpose(0, 1) for x in given]
        self.sides = {number: _find(module, tensors, source) for number, source in binding.sources}
        self._pending = binding.other_nodes

    def operand(self, side: Side) -> Tensor:
        tensor = self.sides[self.binding.value(side).number]
        if side.arrangement is None:
            return tensor
        shape = self.binding.nodes[side.node].results[0].shape
        if self.binding.nodes[side.node].name.startswith("index_put"):
            tensor = tensor[(..., *[None] * (len(shape) - tensor.dim()))]
        return side.arrangement.arrange(tensor.expand(shape), self.binding.extent)

    def pack(self, keeps_padding: bool, call: Call | None) -> Packing:
        replay(self.binding.all_nodes, self.sides, self.states[0].device)
        self._pending, step = [], self.plan.program.attend
        terms = [(term, term.operand and self.operand(term.operand)) for term in step.terms]
        return pack_pairs(terms, self.states[0], step.heads, keeps_padding, call)

    def described(self) -> Layer:
        replay(self._pending, self.sides, self.states[0].device)
        self._pending = []
        return with_weights(self.plan.sketch, self.operand, not dropout_is_off())

    def outputs(
        self,
        packing: Packing,
        backend: str,
        fused: Callable[..., Tensor] | None = None,
        with_noise: bool = False,
    ) -> list[Any]:
        """The result's tensors, with None for maps. `fused` replaces our whole-layer kernels."""
        replay(self._pending, self.sides, self.states[0].device)
        self._pending, program = [], self.plan.program
        registers = dict(enumerate(map(packing.tokens.pack, self.states)))
        if self.plan.sketch is None or (packing.has_keys is not None and not fused):
            self._step(registers, packing, backend)
        else:
            inputs = registers[0], packing.table, packing.layout
            out = fused(*inputs) if fused else run_layers([self.described()], *inputs, backend)
            registers[next(reversed(program.steps))] = out
        found: list[Any] = []
        for output, value in zip(program.outputs, self.binding.trace.results, strict=True):
            if isinstance(output, Output):
                x = packing.tokens.unpack(
                    output.rows.read(registers), output.graph_major, with_noise
                )
                found.append(x if output.graph_first else x.transpose(0, 1))
            else:
                found.append(self.sides[value.number] if output == "side" else None)
        return found

    def _step(self, registers: dict[int, Tensor], packing: Packing, backend: str) -> None:
        tokens, dtype = registers[0].shape[0], registers[0].dtype

        def load(item: Rows | Side, group: int | None) -> Tensor:
            if isinstance(item, Rows):
                x = item.read(registers)
                return x if group in (None, x.shape[1]) else x.unflatten(1, (-1, group))
            x = self.operand(item)
            if item.arrangement is not None:
                x = packing.tokens.pack(axes_.without_repeats(x, 3))
            # The host's casts of its hidden states are not kept, so it must not lose one here.
            return x.to(dtype) if x.is_floating_point() and x.dim() else x

        for register, step in self.plan.program.steps.items():
            if isinstance(step, Apply):
                read = functools.partial(load, group=step.group)
                args, kwargs = substitute((step.args, step.kwargs), Rows | Side, read)
                out = step.op(*args, **kwargs)
            else:
                q, k, v = (x.read(registers).unflatten(1, (step.heads, -1)) for x in step[:3])
                if packing.factor is not None:
                    q = q * packing.factor[:, None].to(q.dtype)
                if packing.has_keys is not None:
                    q = q * packing.has_keys[..., None]
                rate = 0.0 if dropout_is_off() else step.dropout_p
                out = attend(q, k, v, packing.table, packing.layout, rate, step.scale, backend)
            registers[register] = out if out.dim() == 2 else out.reshape(tokens, -1)
