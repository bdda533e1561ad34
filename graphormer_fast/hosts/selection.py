"""Chooses the modules to replace, from what the example did."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .arguments import Unsupported
from .caller import Caller, InlineCaller
from .example import observe
from .layer import FastLayer
from .pairs import FastPairs
from .replacement import Options, replacement_of, swap
from .report import AS_A_BIAS, is_within

_MAPS_ARE_USED = Unsupported(
    "returns attention maps or scores that the model uses",
    remedy="The kernels keep none, so return them only if an argument asks for them",
)


class Selection:
    def __init__(self, model: nn.Module, example: Callable[[], Any], options: Options) -> None:
        self.model, self.example, self.options = model, example, options
        self.parts, self.seen = dict(model.named_modules()), observe(model, example)
        self.layers: dict[str, FastLayer] = {}
        self.refusals: dict[str, Unsupported] = {}

    def run(self) -> None:
        """Raises a `ValueError` if no layer can be replaced."""
        while True:
            callers, functions = self._replace_all()
            observe(self.model, self.example, with_parts=False)
            used = [name for name, layer in self.layers.items() if layer.are_maps_used]
            if not used:
                break
            self.refusals |= dict.fromkeys(used, _MAPS_ARE_USED)
        for module in functions:
            if not replacement_of(module).is_table_used and not module._modules:
                swap(module, None)  # a lone lookup gains nothing, unless its table is used further
        if not any(layer.got_table for layer in self.layers.values()):
            around_all = [x for x in callers if all(is_within(y, x) for y in self.layers)]
            for name in [x for x in around_all if x in self.seen.calls][-1:]:
                self.refusals.pop(name, None)
                if self._replace(InlineCaller, name):
                    observe(self.model, self.example, with_parts=False)
        for layer in self.layers.values():
            layer.got_table = bool(layer.got_table)

    def _replace_all(self) -> tuple[list[str], list[nn.Module]]:
        """Returns the names of the modules around the layers, and the functions of each pair."""
        self.layers, self.options.skipped = {}, {}
        for part in self.parts.values():
            swap(part, None)
        for chain in self.seen.chains:
            self._choose_layer(chain)
        if not self.layers:
            raise ValueError(f"cannot accelerate this model: {self._why_no_layer()}")
        callers = [
            name
            for name, part in self.parts.items()
            if any(is_within(layer, name) and layer != name for layer in self.layers)
            and type(part).forward is not nn.Module.forward
            and not isinstance(part, nn.DataParallel | nn.parallel.DistributedDataParallel)
        ]
        for name in callers:
            swap(self.parts[name], Caller(self.options, name))
        return callers, self._choose_pair_functions()

    def _why_no_layer(self) -> str:
        if not self.seen.chains:
            return "the example ran no softmax attention in it; check that it calls this very model"
        name = next(iter(self.seen.chains))[-1]
        return ". ".join(
            filter(None, (self.refusals[name].about(name), self.refusals[name].remedy))
        )

    def _replace(self, kind: Any, name: str) -> Any:
        """Returns the module's program for the example's call, or None if it has none."""
        module, before = self.parts[name], replacement_of(self.parts[name])
        if "forward" in vars(module):
            self.refusals[name] = Unsupported("has a patched forward")
        if name not in self.refusals:
            swap(module, kind(self.options, name))
            try:
                return replacement_of(module).lookup(module, *self.seen.calls[name])[0]
            except Unsupported as reason:
                self.refusals[name] = reason.copy()
                swap(module, before)
        return None

    def _choose_layer(self, chain: tuple[str, ...]) -> None:
        """Around a softmax: Graphormer's layer if there is one, else the most that is understood.

        The modules within it stand by, and take over in a call that it cannot serve.
        """
        names, programs = [name for name in chain if self.seen.softmaxes[name] == 1], {}
        if not names:
            self.refusals[chain[-1]] = Unsupported("runs several softmaxes in its own forward")
        for name in names:
            program = self._replace(FastLayer, name)
            if program and program.maps and not name:  # no caller is there to leave them unread
                self.refusals[name] = _MAPS_ARE_USED
            elif program:
                programs[name] = program
                if program.describe:
                    break
        chosen = max(programs, key=lambda x: bool(programs[x].describe), default=None)
        for name in names:
            if chosen is None or not is_within(name, chosen) or name in self.refusals:
                swap(self.parts[name], None)
            elif name != chosen:
                swap(self.parts[name], FastLayer(self.options, name))
        if chosen is None:
            self.options.skipped[chain[-1]] = self.refusals[chain[-1]].about("it")
            return
        self.layers[chosen] = replacement_of(self.parts[chosen])
        outer = chain[chain.index(chosen) - 1]
        if outer in self.refusals and not programs[chosen].has_feed_forward:
            self.options.skipped[chosen] = self.refusals[outer].about("the module around it")

    def _choose_pair_functions(self) -> list[nn.Module]:
        """The outermost modules beside the layers that are functions of each pair."""
        shapes = set()
        for name, layer in self.layers.items():
            graphs, tokens = layer.example.sizes_of(self.seen.calls[name][1])  # type: ignore[union-attr, misc]
            shapes |= {(graphs, n, n) for n in (tokens, tokens - 1)}
        taken, chosen = [*self.layers, *self.options.skipped], list[str]()
        for name, (_, tensors) in self.seen.calls.items():
            is_free = not any(is_within(name, x) or is_within(x, name) for x in taken + chosen)
            results = self.seen.result_shapes.get(name, ())
            gives_pairs = any(shape.count(n) > 1 for shape in results for _, n, _ in shapes)
            if is_free and gives_pairs and any(x.shape[:3] in shapes for x in tensors):
                if self._replace(FastPairs, name):
                    chosen.append(name)
                else:
                    self.options.skipped[name] = AS_A_BIAS + self.refusals[name].about("it")
        return [self.parts[name] for name in chosen]
