"""The forward of a module that calls replaced layers: the host's own, within a `Scope`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..compat.sizes import Sizes
from ..ops.chooser import Route
from .arguments import TreeSpec, Unsupported, flatten_call
from .inline_bias import InlineProgram
from .known import name_bad_input
from .replacement import Replacement
from .report import BIAS_TABLE, Status
from .scope import Scope, active, current_scope
from .signature import Signature, pair_signatures


class Caller(Replacement):
    role = "caller"

    def __call__(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if active.get():
            return self._run(module, forward, args, kwargs)
        given = (x for x in (kwargs, *args, *kwargs.values()) if isinstance(x, dict))
        scope = Scope(next((x for x in given if isinstance(x.get("sizes"), Sizes)), {}))
        token = active.set(scope)
        try:
            out = self._run(module, forward, args, kwargs)
        finally:
            active.reset(token)
        scope.close()
        return out

    def _run(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except (IndexError, RuntimeError):
            name_bad_input(module, forward, args, kwargs)
            raise


class InlineCaller(Caller):
    """One whose own forward also computes the layers' bias."""

    role, build, fewest_tokens = "inline", InlineProgram, 2
    is_result_kept = False

    def signatures(self, spec: TreeSpec, tensors: Sequence[Tensor]) -> list[Signature]:
        return pair_signatures(spec, tensors)

    def status(self, module: nn.Module) -> Status:
        return Status(Route(BIAS_TABLE))

    def _run(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        try:
            program, inputs = self.lookup(module, *flatten_call(args, kwargs))
            bias = program.tabulate(inputs, current_scope(), self)
        except Unsupported as reason:
            return self.fall_back(reason, forward, args, kwargs)
        return program.run(module, inputs, bias)
