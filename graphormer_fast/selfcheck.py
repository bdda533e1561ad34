"""Compares a backend with plain PyTorch in fp64, for `graphormer-fast check` and the tests."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import reference
from .config import GraphormerConfig
from .data.capacity import Capacity
from .data.collation import collate
from .data.synthetic import random_molecule
from .frozen.freezing import freeze
from .layout import PairLayout
from .model import Graphormer
from .ops.attention.op import attend, draw_seed
from .reference.attention import packed_attention
from .reference.compare import error_ratio, relative_error

Results = dict[str, Tensor]

FACTORS = ("score_factor", "weight_factor")
PARITY_TOLERANCE = 1e-5
# Below this, fp32 errors reflect the order of a sum, not a fault.
FP32_NOISE = PARITY_TOLERANCE / 5
_FROZEN_TOLERANCES = {"fp32": PARITY_TOLERANCE, "bf16": 2e-2, "int8": 6e-2}


@dataclass
class Problem:
    operands: list[Tensor]
    """q, k, v, the table, and then the factors that `factors` names."""
    grad_out: Tensor
    ids: Tensor
    sizes: Tensor
    dropout_p: float = 0.0
    factors: Sequence[str] = ()

    def _named(self, operands: list[Tensor]) -> dict[str, Any]:
        return dict(zip(("q", "k", "v", "table", *self.factors), operands, strict=True))

    def gradients_of(self, out: Tensor, operands: list[Tensor]) -> dict[str, Tensor]:
        wanted = {f"grad_{name}": x for name, x in self._named(operands).items() if x.requires_grad}
        found = torch.autograd.grad(out, list(wanted.values()), self.grad_out.to(out.dtype))
        return {"out": out.detach(), **dict(zip(wanted, found, strict=True))}

    def fused(self, backend: str) -> dict[str, Tensor]:
        torch.manual_seed(0)
        options = {"dropout_p": self.dropout_p, "scale": None, "backend": backend}
        layout = PairLayout.of(self.sizes, self.ids)
        out = attend(**self._named(self.operands), layout=layout, **options)
        return self.gradients_of(out, self.operands)

    def plain(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Plain PyTorch in this dtype, under the same dropout mask."""
        torch.manual_seed(0)
        seed = draw_seed(self.ids.device) if self.dropout_p else None
        operands = [x.detach().to(dtype).requires_grad_(x.requires_grad) for x in self.operands]
        options = {"seed": seed, "dropout_p": self.dropout_p, "scale": operands[0].shape[2] ** -0.5}
        out = packed_attention(**self._named(operands) | options, ids=self.ids, sizes=self.sizes)
        return self.gradients_of(out, operands)


def random_problem(
    sizes: Sequence[int],
    heads: int,
    head_dim: int,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    dropout_p: float = 0.0,
    relations: int = 23,
    factors: Sequence[str] = (),
) -> Problem:
    """Random attention inputs. Relation 0 is masked, and covers one whole row of each graph and the
    first half of another."""
    generator = torch.Generator().manual_seed(sum(sizes) + heads + head_dim)
    blocks = [torch.randint(relations, (n, n), generator=generator) for n in sizes]
    for block in blocks:
        block[1:2] = 0
        block[2:3, : len(block) // 2] = 0
    ids = torch.cat([block.flatten() for block in blocks])
    *qkv, grad_out = torch.randn(4, sum(sizes), heads, head_dim, generator=generator)
    table = torch.randn(relations, heads, generator=generator)
    table[0] = float("-inf")
    scales = torch.randn(len(factors), relations, heads, generator=generator)
    return Problem(
        [x.to(device, dtype).requires_grad_() for x in (*qkv, table, *scales)],
        grad_out.to(device, dtype),
        ids.to(torch.uint16 if relations <= 2**16 else torch.int32).to(device),
        torch.tensor(sizes),
        dropout_p,
        factors,
    )


def error_ratios(problem: Problem, backend: str, always_allowed: float = 0.0) -> dict[str, float]:
    """`compare.error_ratio` for attention's output and each gradient. Above 1, or NaN, is a
    mismatch."""
    dtype = problem.grad_out.dtype
    exact, plain, fused = problem.plain(torch.float64), problem.plain(dtype), problem.fused(backend)
    return _ratios(fused, plain, exact, dtype, always_allowed)


def _ratios(
    fused: Results, plain: Results, exact: Results, dtype: torch.dtype, always_allowed: float
) -> dict[str, float]:
    return {
        name: error_ratio(fused[name], plain[name], truth, dtype, always_allowed)
        for name, truth in exact.items()
    }


def _molecules(*sizes: int) -> list[Any]:
    generator = np.random.default_rng(0)
    return [random_molecule(nodes, generator) for nodes in sizes]


def _random_model(backend: str, preset: str = "slim", **fields: Any) -> Graphormer:
    torch.manual_seed(0)
    model = Graphormer(GraphormerConfig.preset(preset, **fields), backend=backend)
    for table in model.encoder.graph_encoder.graph_attn_bias.parameters():
        torch.nn.init.normal_(table, std=0.8)  # small biases would hide a wrong path
    return model


def step_ratios(
    device: torch.device, backend: str, dtype: torch.dtype, biased: bool, **fields: Any
) -> dict[str, float]:
    """As `error_ratios`, for a training step of a one-layer model, with dropout and a capacity.

    A half-precision `dtype` is used through autocast. `biased` adds a bias per pair, and `fields`
    go to the config.
    """
    fields |= dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.1)
    model = _random_model(backend, num_hidden_layers=1, **fields).to(device)
    encoder = model.encoder.graph_encoder
    encoder.dropout_module.p = 0.0  # torch's own masks may depend on the dtype
    graphs = _molecules(1, 9, 40, 5)
    capacity = Capacity.fit(graphs, model.config, 3)
    batch = collate(graphs[:3], model.config, capacity=capacity).to(device)
    bias = torch.randn(capacity.pairs, model.config.num_attention_heads).to(device)
    grad_out = torch.randn(batch.num_tokens, model.config.embedding_dim).to(device)

    def results(name: str, weights: torch.dtype, matmuls: torch.dtype) -> dict[str, Tensor]:
        twin = copy.deepcopy(model).to(weights)
        twin.backend, parts = name, twin.encoder.graph_encoder
        pair_bias = bias.to(weights, copy=True).requires_grad_() if biased else None
        torch.manual_seed(1)
        with torch.autocast(device.type, matmuls, matmuls.itemsize == 2):
            out = twin.encode(batch, pair_bias=pair_bias)
        out.backward(grad_out.to(out.dtype))
        groups: dict[str, list[Any]] = {
            "grad_layer": list(parts.layers.parameters()),
            "grad_embedding": list(parts.graph_node_feature.parameters()),
            "grad_table": list(parts.graph_attn_bias.parameters()),
        } | ({} if pair_bias is None else {"grad_pair_bias": [pair_bias]})
        found = {key: torch.cat([x.grad.flatten() for x in xs]) for key, xs in groups.items()}
        return {"out": out.detach(), **found}

    exact = results("reference", torch.float64, torch.float64)
    plain, fused = (results(name, torch.float32, dtype) for name in ("reference", backend))
    return _ratios(fused, plain, exact, dtype, PARITY_TOLERANCE)


def frozen_ratios() -> dict[str, float]:
    """For each precision of `freeze`: the relative error of the last states, over its tolerance."""
    model = _random_model("reference", num_hidden_layers=2).eval()
    batch = collate(_molecules(1, 9, 23, 40, 70), model.config)
    found = {name: freeze(model, name).encode(batch) for name in _FROZEN_TOLERANCES}
    with torch.no_grad():
        truth = model.double().encode(batch)
    return {
        name: relative_error(found[name], truth) / tolerance
        for name, tolerance in _FROZEN_TOLERANCES.items()
    }


def model_ratios(device: torch.device, backend: str) -> dict[str, float]:
    """The relative errors of a whole model's logits and gradients, over the parity tolerance."""
    graphs = _molecules(1, 9, 23, 40, 70)
    model = _random_model(backend, num_hidden_layers=2, num_classes=4).eval()
    config = model.config
    dense = reference.DenseGraphormer(config, model.state_dict()).double().eval()

    def results(module: torch.nn.Module, batch: object) -> list[Tensor]:
        logits = module(batch)
        gradients = torch.autograd.grad(logits.square().sum(), list(module.parameters()))
        return [logits, torch.cat([x.flatten() for x in gradients])]

    found = results(model.to(device), collate(graphs, config).to(device))
    exact = results(dense, reference.dense_batch(graphs, config))
    return {
        name: relative_error(x, truth) / PARITY_TOLERANCE
        for name, x, truth in zip(("logits", "gradients"), found, exact, strict=True)
    }
