"""Attention over packed graphs: checks the arguments, and runs the chosen backend."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...batch import GraphBatch, check_is_batch
from ...layout import PairLayout
from ...limits import MAX_HEAD_DIM
from ..chooser import autocast_dtype
from .definition import ATTENTION, Attention
from .padded import padded_attention
from .route import choose_attention


def draw_seed(device: torch.device, *shape: int) -> Tensor:
    """Dropout seeds from the device's generator, so that `manual_seed` and checkpointing work."""
    return torch.randint(2**62, shape, dtype=torch.int64, device=device)


def _check_floats(name: str, x: Tensor, device: torch.device | None, owner: str) -> None:
    if not isinstance(x, Tensor) or not x.dtype.is_floating_point:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a floating-point tensor, not {found}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, but {owner} is on {device}")


def check_operands(axes: str, q: Tensor, k: Tensor, v: Tensor, name: str, bias: Tensor) -> None:
    device = getattr(q, "device", None)
    for label, x in (("q", q), ("k", k), ("v", v), (name, bias)):
        _check_floats(label, x, device, "q")
    shape = q.shape
    if len(shape) != axes.count(",") + 1 or not shape == k.shape == v.shape:
        shapes = [list(x.shape) for x in (q, k, v)]
        raise ValueError(f"q, k and v must all be [{axes}], not {shapes}")
    if shape[-2] < 1 or not 1 <= shape[-1] <= MAX_HEAD_DIM:
        raise ValueError(
            f"q has {shape[-2]} heads of dim {shape[-1]}; there must be a head, of dim 1 to "
            f"{MAX_HEAD_DIM}"
        )


def check_table(table: Tensor, batch: GraphBatch, tokens: int, heads: int) -> None:
    """Checks a [relations, heads] table. After `with_relations`, it may have unused rows at its
    end."""
    check_is_batch(batch)
    ids, relations, shape = batch.layout.ids, batch.num_relations, table.shape
    if tokens != batch.num_tokens:
        raise ValueError(f"there are {tokens} tokens, but the batch has {batch.num_tokens}")
    if (
        len(shape) != 2
        or shape[1] != heads
        or (shape[0] < relations if batch.own_relations else shape[0] != relations)
    ):
        raise ValueError(
            f"table must be [relations, heads] = [{relations}, {heads}], not {list(table.shape)}"
        )
    if ids.device != table.device:
        raise ValueError(f"the batch is on {ids.device}, but the table is on {table.device}")
    if ids.dtype not in (torch.uint16, torch.int32):
        raise TypeError(f"relation_ids must be uint16 or int32, not {ids.dtype}")


def add_pair_bias(
    table: Tensor, batch: GraphBatch, pair_bias: Tensor | None
) -> tuple[Tensor, GraphBatch]:
    """Adds `pair_bias` [pairs, heads]. Returns a table with a row per pair, and a batch that
    indexes it."""
    if pair_bias is None:
        return table, batch
    ids = batch.relation_ids
    _check_floats("pair_bias", pair_bias, ids.device, "the batch")
    if pair_bias.shape != (ids.shape[0], table.shape[1]):
        raise ValueError(
            f"pair_bias must be [pairs, heads] = [{ids.shape[0]}, {table.shape[1]}], "
            f"not {list(pair_bias.shape)}"
        )
    per_pair = batch.with_layout(batch.layout.per_pair(), ids.shape[0])
    return F.embedding(ids.int(), table) + pair_bias, per_pair


def prepare_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    layout: PairLayout,
    dropout_p: float,
    scale: float | Tensor | None,
    backend: str,
    seed: Tensor | None = None,
    *,
    score_factor: Tensor | None = None,
    weight_factor: Tensor | None = None,
) -> tuple[Attention, str]:
    """Applies autocast, draws a missing seed and chooses the route. The caller checks the
    shapes."""
    if isinstance(scale, Tensor):  # it may be learned
        if scale.numel() != 1:
            raise ValueError(f"scale must be one number, not of shape {list(scale.shape)}")
        q, scale = q * scale.reshape(()), 1.0
    if dtype := autocast_dtype(q.device.type):
        q, k, v = (x if x.dtype == torch.float64 else x.to(dtype) for x in (q, k, v))
    if k.dtype != q.dtype or v.dtype != q.dtype:
        raise TypeError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, not {dropout_p}")
    factors = score_factor, weight_factor
    route = choose_attention(backend, q, k, v, table, layout, bool(dropout_p), factors=factors).name
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    if not dropout_p or route == "padded":
        seed = None
    elif seed is None:
        seed = draw_seed(q.device)
    return Attention(q, k, v, table, layout, seed, float(dropout_p), scale, *factors), route


def run(inputs: Attention, route: str) -> Tensor:
    return padded_attention(inputs) if route == "padded" else ATTENTION(inputs, route)


def attend(*arguments: Any, **options: Any) -> Tensor:
    """Attention on a `PairLayout`, without shape checks. It takes the arguments of
    `prepare_inputs`."""
    return run(*prepare_inputs(*arguments, **options))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    batch: GraphBatch,
    dropout_p: float = 0.0,
    scale: float | Tensor | None = None,
    backend: str = "auto",
    *,
    pair_bias: Tensor | None = None,
    score_factor: Tensor | None = None,
    weight_factor: Tensor | None = None,
) -> Tensor:
    """Attention within each graph, where `r` is a pair's relation:

        scores = scale * q.k * score_factor[r] + table[r] + pair_bias
        result = dropout(softmax(scores) * weight_factor[r]) v

    q, k, v and the result are [batch.num_tokens, heads, head_dim]. `table` and both factors are
    [batch.num_relations, heads], and `pair_bias` is [pairs, heads]. `-inf` in `table` or
    `pair_bias` masks, and a query with every key masked gives zeros. Factors must be finite.
    `scale` defaults to head_dim^-0.5. `backend` is "auto", "cpu", "triton", "padded" (SDPA) or
    "reference"; a named backend never falls back.
    """
    check_operands("tokens, heads, head_dim", q, k, v, "table", table)
    tokens, heads, _ = q.shape
    check_table(table, batch, tokens, heads)
    factors = {}
    for name, factor in (("score_factor", score_factor), ("weight_factor", weight_factor)):
        if factor is None:
            continue
        _check_floats(name, factor, q.device, "q")
        if factor.shape != table.shape:
            raise ValueError(
                f"{name} must be [relations, heads] = {list(table.shape)}, as the table is, "
                f"not {list(factor.shape)}"
            )
        factors[name] = factor if pair_bias is None else F.embedding(batch.layout.ids.int(), factor)
    table, batch = add_pair_bias(table, batch, pair_bias)
    return attend(q, k, v, table, batch.layout, dropout_p, scale, backend, **factors)
