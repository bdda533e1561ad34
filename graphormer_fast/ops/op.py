"""Turns kernels into a torch operator with a schema, shapes, autograd and a reference."""

import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .chooser import is_transformed

Inputs = TypeVar("Inputs", bound=tuple[Any, ...])

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    list[Tensor]: "Tensor[]",
}
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


class Kernel(NamedTuple):
    """One backend's implementation of an operator. Its results are new, contiguous tensors."""

    forward: Callable[[Any, bool], Sequence[Tensor]]
    """Takes (inputs, save). Returns the result and then, if `save`, what the backward pass
    needs."""
    backward: Callable[[Any, Sequence[Any], Tensor, frozenset[str]], dict[str, Tensor]]
    """Takes (inputs, outputs, grad_out, needs). Returns at least the gradients named in `needs`,
    each in its input's dtype. A nested input has a dotted name, such as "atoms.weight" or
    "parameters.3"."""


class _Structure:
    """Flattens a nested NamedTuple by its annotations, which also give each leaf's schema type."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.children: list[_Structure | None] = []
        self.leaves: list[tuple[str, str]] = []
        for name, hint in typing.get_type_hints(kind).items():
            first, *others = [hint] if hint in _SCHEMA_TYPES else typing.get_args(hint) or [hint]
            child = None if first in _SCHEMA_TYPES else _Structure(first)
            self.children.append(child)
            if child is None:
                self.leaves.append((name, _SCHEMA_TYPES[first] + "?" * (type(None) in others)))
            else:
                self.leaves += [(f"{name}.{inner}", schema) for inner, schema in child.leaves]
        self._nested = any(self.children)

    def flatten(self, value: Any, leaves: list[Any]) -> list[Any]:
        if not self._nested:
            leaves += [*value]  # Dynamo 2.12 cannot add a NamedTuple to a list
            return leaves
        for child, field in zip(self.children, value, strict=True):
            if child is None:
                leaves.append(field)
            else:
                child.flatten(field, leaves)
        return leaves

    def build(self, leaves: Iterator[Any]) -> Any:
        return self.kind._make([c.build(leaves) if c else next(leaves) for c in self.children])


class Op(Generic[Inputs]):
    """`op(inputs, route)` computes `reference(inputs)` with the kernel registered for `route`.

    `inputs` is a NamedTuple of tensors, scalars and further such tuples. Its last field may be a
    list of tensors. The fields' names and order form the schema, which exported programs store.
    `shapes(inputs, save)` returns empty tensors like the kernels' outputs. The result is saved for
    the backward pass only with `needs_result`, so otherwise a caller may change it in place.
    """

    def __init__(
        self,
        name: str,
        inputs: type[Inputs],
        *,
        reference: Callable[[Inputs], Tensor],
        shapes: Callable[[Inputs, bool], Sequence[Tensor]],
        needs_result: bool = False,
    ) -> None:
        self.name, self.reference, self.shapes = name, reference, shapes
        self.kernels: dict[str, Kernel] = {}
        self._needs_result = needs_result
        self._structure = _Structure(inputs)
        leaves = self._structure.leaves
        self._names = [leaf for leaf, _ in leaves]
        self._tensors = [i for i, (_, kind) in enumerate(leaves) if kind in ("Tensor", "Tensor?")]
        self._has_list = leaves[-1][1] == "Tensor[]"

        def define(name: str, run: Any, fake: Any, first: str) -> Any:
            rest = ", ".join(f"{kind} {leaf.replace('.', '_')}" for leaf, kind in leaves)
            schema = f"(str route, {first}, {rest}) -> Tensor[]"
            operator = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
            operator.register_fake(fake)
            return operator

        name = f"graphormer_fast::{name}"
        self.operator = define(name, self._forward, self._forward_shapes, "bool keep")
        self._backward_operator = define(
            f"{name}_backward",
            self._backward,
            self._backward_shapes,
            "int[] needs, Tensor?[] outputs, Tensor grad_out",
        )
        self.operator.register_autograd(
            self._operator_gradients,
            setup_context=lambda ctx, inputs, output: self._save(ctx, self._spread(inputs), output),
        )

    def register(self, route: str, forward: Any, backward: Any) -> None:
        self.kernels[route] = Kernel(forward, backward)

    def __call__(self, inputs: Inputs, route: str) -> Tensor:
        if route == "reference":
            return self.reference(inputs)
        save = False
        if torch.is_grad_enabled():
            leaves = self._spread(self.flatten(inputs))
            for index in self._tensor_places(leaves):
                if leaves[index] is not None and leaves[index].requires_grad:
                    save = True
                    break
        if _is_traced(inputs[0]):
            return self.operator(route, save, *self.flatten(inputs))[0]
        # The dispatcher costs as much as a small kernel, so eager calls bypass it.
        if save:
            return _Eager.apply(self, (route, inputs), *leaves)
        return self.kernels[route].forward(inputs, False)[0]

    def flatten(self, inputs: Inputs) -> list[Any]:
        """The torch operator's arguments that follow the route and the flag to save."""
        return self._structure.flatten(inputs, [])

    def _spread(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """Inlines the trailing list of tensors, since autograd needs them one by one. The schema
        keeps them in a list, since an operator has at most 64 arguments."""
        return [*leaves[:-1], *leaves[-1]] if self._has_list else leaves

    def _gather(self, spread: Sequence[Any], before: int = 0) -> Sequence[Any]:
        last = before + len(self._names) - 1
        return [*spread[:last], list(spread[last:])] if self._has_list else spread

    def _tensor_places(self, spread: Sequence[Any]) -> list[int]:
        return [*self._tensors, *range(len(self._names) - self._has_list, len(spread))]

    def _forward(self, route: str, save: bool, *leaves: Any) -> list[Tensor]:
        return list(self.kernels[route].forward(self._structure.build(iter(leaves)), save))

    def _forward_shapes(self, route: str, save: bool, *leaves: Any) -> list[Tensor]:
        return list(self.shapes(self._structure.build(iter(leaves)), save))

    def _backward(
        self, route: str, needs: list[int], outputs: list[Any], grad_out: Tensor, *leaves: Any
    ) -> list[Tensor]:
        """Copies the gradients that share memory, which a torch operator's results must not do."""
        found = self._run_backward(route, needs, outputs, grad_out, *leaves)
        taken = {grad_out.untyped_storage().data_ptr()}
        shared, copies = [], []
        for index, gradient in enumerate(found):
            memory = gradient.untyped_storage().data_ptr()
            if memory in taken or gradient.storage_offset() or not gradient.is_contiguous():
                found[index] = gradient.new_empty(gradient.shape)
                shared.append(gradient)
                copies.append(found[index])
            taken.add(memory)
        if copies:
            torch._foreach_copy_(copies, shared)  # a few launches for all of a model's gradients
        return found

    def _run_backward(
        self, route: str, needs: list[int], outputs: list[Any], grad_out: Tensor, *leaves: Any
    ) -> list[Tensor]:
        fixed = len(self._names) - self._has_list
        names = [self._names[i] if i < fixed else f"{self._names[-1]}.{i - fixed}" for i in needs]
        inputs = self._structure.build(iter(leaves))
        found = self.kernels[route].backward(inputs, outputs, grad_out, frozenset(names))
        return [found[name] for name in names]

    def _backward_shapes(
        self, route: str, needs: list[int], outputs: list[Any], grad_out: Tensor, *leaves: Any
    ) -> list[Tensor]:
        spread = self._spread(leaves)
        return [spread[index].new_empty(spread[index].shape) for index in needs]

    def _save(self, ctx: Any, arguments: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        ctx.route, _, *ctx.leaves = arguments
        places = self._tensor_places(ctx.leaves)
        tensors = [ctx.leaves[index] for index in places]
        for index in places:
            ctx.leaves[index] = None
        ctx.save_for_backward(*tensors, outputs[0] if self._needs_result else None, *outputs[1:])

    def _operator_gradients(self, ctx: Any, grad_outs: list[Tensor]) -> tuple[Any, ...]:
        wanted = self._spread(ctx.needs_input_grad)
        found = self._gradients(ctx, wanted, grad_outs[0], self._backward_operator)
        return tuple(self._gather(found, before=2))

    def _gradients(
        self, ctx: Any, wanted: Sequence[bool], grad_out: Tensor, run: Any
    ) -> tuple[Tensor | None, ...]:
        saved, leaves = ctx.saved_tensors, list(ctx.leaves)
        places = self._tensor_places(leaves)
        for index, tensor in zip(places, saved, strict=False):
            leaves[index] = tensor
        needs = [index for index in places if wanted[index + 2]]
        batched = torch._C._functorch.is_legacy_batchedtensor(grad_out)
        if torch.is_grad_enabled() or batched or is_transformed():
            found = self._reference_gradients(leaves, needs, grad_out)
        else:
            found = run(
                ctx.route, needs, list(saved[len(places) :]), grad_out, *self._gather(leaves)
            )
        gradients: list[Tensor | None] = [None] * len(wanted)
        for index, gradient in zip(needs, found, strict=True):
            gradients[index + 2] = gradient
        return tuple(gradients)

    def _reference_gradients(self, leaves: list[Any], needs: list[int], grad_out: Tensor) -> Any:
        """Gradients through the reference implementation, which can be differentiated again or
        batched."""
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(grad_out.device.type, enabled=False):
            # A view of each input keeps their gradients apart, even if one input depends on
            # another.
            for index in needs:
                leaves[index] = leaves[index].view_as(leaves[index])
            out = self.reference(self._structure.build(iter(self._gather(leaves))))
        wanted = [leaves[index] for index in needs]
        return torch.autograd.grad(
            out, wanted, grad_out, create_graph=differentiable, allow_unused=True
        )


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op[Any], call: tuple[str, Any], *leaves: Any) -> Tensor:
        route, inputs = call
        outputs = op.kernels[route].forward(inputs, True)
        ctx.op = op
        op._save(ctx, (route, True, *leaves), outputs)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.op._gradients(ctx, ctx.needs_input_grad, grad_out, ctx.op._run_backward)


def _is_traced(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(x) not in (Tensor, nn.Parameter)
        or torch._C._get_tracing_state() is not None
        or torch._C._get_dispatch_mode(_PROXY_MODE) is not None
    )
