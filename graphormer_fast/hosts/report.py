"""An accelerated model's lines in `explain`. Internal."""

from collections.abc import Iterator

import torch
from torch import nn

from ..ops.chooser import Route, choose
from ..ops.description import hook_on
from ..ops.layer.route import choose_layer
from .axes import PROBE
from .calls import Declined
from .fingerprint import fingerprint
from .layers import FastLayer
from .outer import Outer
from .plans import Plan, Run
from .relations import FastPairs
from .swapping import replacement_of


def _kernels(module: nn.Module, layer: FastLayer, plan: Plan) -> Route:
    like = next(module.parameters(), torch.empty(0))
    x = like.new_empty((PROBE.tokens, plan.program.widths[0]))
    backend, heads = layer.settings.backend, plan.program.attend.heads
    if plan.sketch is None:
        route = choose(backend, x)
        if not plan.has_feed_forward:
            return Route("attention alone", route.reason or layer.obstacle)
        return Route("steps", route.reason or f"it {plan.not_fused}")
    if layer.make_runner is not None:
        return Route(str(layer.make_runner))
    described = Run(plan, plan.probe, module, [x.to(like.device) for x in plan.sample.tensors])
    table = x.new_empty((1, heads), dtype=torch.promote_types(x.dtype, torch.float32))
    return choose_layer(backend, described.described(), x, table)


def routes(module: nn.Module) -> Iterator[tuple[str, Route]]:
    """The tier and what blocks a higher one, then each part."""
    own = replacement_of(module)
    if own is None:
        return
    settings, rows = own.settings, []
    edit, is_training = hook_on(module) and "it has a hook", module.training
    if isinstance(own, Outer):
        edit, is_training, _ = own.survey(module)
    need = edit or settings.padding_need(is_training)
    blocks = {3: need and f"the padding is computed too, because {need}", 2: ""}
    for name, part in module.named_modules():
        found = replacement_of(part)
        path = ".".join(filter(None, (own.name, name)))
        if isinstance(found, FastPairs) or (isinstance(found, Outer) and found.inline):
            rows.append((name, Route("bias once per distinct pair")))
        elif reason := settings.left_alone.get(path) or settings.padded_pairs.get(path):
            rows.append((name, Route("the host's own code", f"it {reason}")))
        elif isinstance(found, FastLayer):
            try:
                plan = found.usual_plan(part, fingerprint(part))
            except Declined as declined:
                rows.append((name, Route("the host's own code", declined.about("it"))))
                continue
            rows.append((name, _kernels(part, found, plan)))
            if not plan.has_feed_forward:
                blocks[3] = blocks[3] or found.obstacle or f"{path} is attention alone"
            elif plan.sketch is None:
                blocks[2] = blocks[2] or f"{path} {plan.not_fused}"
            elif not found.has_table:
                blocks[2] = blocks[2] or f"{path} gets a bias that is no table of distinct pairs"
    if not isinstance(own, FastPairs):
        tier = next((tier for tier in (3, 2) if blocks[tier]), 1)
        yield "", Route(f"tier {tier}", blocks.get(tier) or "")
    yield from rows
