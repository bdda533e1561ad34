"""The forward of a replaced layer, or of an attention module alone."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.chooser import Route, autocast_dtype, choose
from ..ops.description import hook_on
from ..ops.layer.bound import BoundLayer
from ..ops.layer.route import choose_layer
from .arguments import TreeSpec, Unsupported, flatten_call, unflatten
from .capture import capturing, made_up_call
from .edits import has_values, lazy_copy
from .maps import LazyMaps
from .program import LayerProgram
from .replacement import Options, Replacement, is_in_backward
from .report import ATTENTION_ALONE, OWN_CODE, Status
from .scope import current_scope, is_observed, saves_through_hooks
from .signature import Signature, layer_signatures
from .tracing import evaluate


class FastLayer(Replacement):
    role, build = "layer", LayerProgram

    def __init__(self, options: Options, name: str, example: Signature | None = None) -> None:
        super().__init__(options, name, example)
        self.are_maps_used = False
        self.got_table: bool | None = None
        """Whether any call's bias came as a table. None before the first call."""
        self._is_padding_reached = False
        self._choices: dict[float, bool] = {}
        self._runner: Any = None

    def signatures(self, spec: TreeSpec, tensors: Sequence[Tensor]) -> list[Signature]:
        if self.example and self.example.spec == spec and self.example.sizes_of(tensors):
            return [self.example]
        return layer_signatures(spec, tensors)

    def while_capturing(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        leaves = capturing.probe.leaves
        return leaves(module, forward, args, kwargs) if leaves else forward(*args, **kwargs)

    def __call__(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        spec, tensors = flatten_call(args, kwargs)
        try:
            program, inputs = self.lookup(module, spec, tensors)
        except Unsupported as reason:
            return self.fall_back(reason, forward, args, kwargs)
        scope, options = current_scope(), self.options
        if program.maps and scope is None:
            return forward(*args, **kwargs)
        if self._runner is None or self._runner[0] != (options.backend, options.freezer):
            runner = options.freezer.new_layer() if options.freezer else BoundLayer(options.backend)
            self._runner = (options.backend, options.freezer), runner
        # Whoever sees the bias here may ask for its gradient, which a table would bypass.
        is_seen = torch.is_grad_enabled() and (hook_on(module) or any(map(is_observed, tensors)))
        drops_padding = self._drops_padding(program, inputs[program.states])
        outputs, got_table = program.run(
            inputs,
            options.backend,
            None if is_seen else scope,
            self._runner[1],
            self._note_reached if drops_padding else None,
        )
        if got_table or not options.has_warned:  # a hook on the bias may be gone tomorrow
            self.got_table = self.got_table or got_table
        if scope and program.maps:
            maps = self._add_maps(outputs, program, inputs)
        out, *stored = unflatten(program.result_spec, outputs)
        for (path, name), value in zip(program.stored, stored, strict=True):
            setattr(module.get_submodule(path), name, value)
        if scope and program.maps:
            scope.maps += [weakref.ref(x) for x in maps if not any(x is y for y in stored)]
        return out

    def _note_reached(self) -> None:
        self._is_padding_reached = True

    def _drops_padding(self, program: LayerProgram, states: Tensor) -> bool:
        """Once a gradient has reached the padding, it is faster to compute all of it in training.

        A checkpointed call must be repeated with the same choice, and so the same dropout masks.
        Its choice is remembered by the sum of its hidden states.
        """
        is_training = torch.is_grad_enabled() or program.is_random
        choice = not (is_training and self._is_padding_reached)
        if is_training and states.is_cpu and has_values(states):
            if is_in_backward():
                return self._choices.get(float(states.detach().sum()), choice)
            if not torch.is_grad_enabled() or saves_through_hooks():
                self._choices[float(states.detach().sum())] = choice
                if len(self._choices) > 1024:
                    del self._choices[next(iter(self._choices))]
        return choice

    def _add_maps(self, outputs: list[Any], program: Any, inputs: list[Any]) -> list[LazyMaps]:
        """Fills in the results that the kernels do not compute."""
        # The caller or an optimizer may write to these tensors before the maps are read.
        copies = [lazy_copy(x) if at in program.maps.used else None for at, x in enumerate(inputs)]
        has_gradients, device = torch.is_grad_enabled(), inputs[program.states].device
        sizes, autocast = inputs[0], autocast_dtype(device.type)

        @functools.cache
        def results() -> list[Tensor]:
            self.are_maps_used = True
            with torch.set_grad_enabled(has_gradients):
                with torch.autocast(device.type, autocast, autocast is not None):
                    return program.maps.call(sizes, *copies[1:])

        places = [at for at, kind in enumerate(program.outputs) if kind is None]
        for index, at in enumerate(places):
            shape, dtype = evaluate(program.values[at].formula, sizes), program.values[at].dtype
            outputs[at] = LazyMaps(shape, dtype, device, results, index)
        return [outputs[at] for at in places]

    def program(self, module: nn.Module) -> tuple[LayerProgram, Any]:
        """For a call like the example's, to the module as it is now, and its description."""
        assert self.example is not None
        like = next(module.parameters(), torch.empty(0))
        dtypes = tuple(like.dtype if x.is_floating_point else x for x in self.example.dtypes)
        setting = dtypes, like.device, autocast_dtype(like.device.type)
        signature = self.example.with_setting(setting)
        _, snapshot, program = self.find(module, [signature], like, is_free=True)
        if isinstance(program, Unsupported):
            raise program.copy()
        inputs = signature.probe, *made_up_call(signature), *snapshot.tensors, *program.constants
        return program, program.describe and program.describe(program.operands(*inputs)[1])

    def status(self, module: nn.Module) -> Status | None:
        if self.example is None:  # it stands by within another layer, and has not been needed
            return None
        try:
            program, layer = self.program(module)
        except Unsupported as reason:
            return Status(Route(OWN_CODE, reason.about("" if reason.part else "it")))
        backend, x = self.options.backend, next(module.parameters(), torch.empty(0)).new_empty(7, 1)
        if layer is None and not program.has_feed_forward:
            return Status(
                Route(ATTENTION_ALONE, choose(backend, x).reason), 3, "is attention alone"
            )
        if layer is None:
            why = choose(backend, x).reason or f"it {program.not_fused}"
            return Status(Route("steps", why), 2, program.not_fused)
        route = Route(str(self.options.freezer))
        if not self.options.freezer:
            table = x.to(torch.promote_types(x.dtype, torch.float32)).expand(
                7, program.scores.heads
            )
            route = choose_layer(backend, layer, x.expand(7, layer.fc1.weight.shape[1]), table)
        if self.got_table is False:
            return Status(route, 2, "gets a bias that is no table of distinct pairs")
        return Status(route, 1)
