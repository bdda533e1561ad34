"""Attention over a packed batch."""

import torch
from torch import Tensor

from .._native import C
from ..batch import GraphBatch, check_is_batch
from ..reference.attention import packed_attention
from .backends import choose
from .library import run_attention


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator for the device, so that `manual_seed` and checkpointing work."""
    return torch.randint(2**62, (), dtype=torch.int64, device=device)


@torch.compiler.assume_constant_result  # torch 2.11 cannot trace the call
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


def check_operands(axes: str, q: Tensor, k: Tensor, v: Tensor, name: str, bias: Tensor) -> None:
    for label, x in (("q", q), ("k", k), ("v", v), (name, bias)):
        if not isinstance(x, Tensor) or not x.is_floating_point():
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{label} must be a floating-point tensor, not {found}")
        if x.device != q.device:
            raise ValueError(f"{label} is on {x.device}, but q is on {q.device}")
    if q.dim() != axes.count(",") + 1 or k.shape != q.shape or v.shape != q.shape:
        shapes = [list(x.shape) for x in (q, k, v)]
        raise ValueError(f"q, k and v must all be [{axes}], not {shapes}")
    if q.shape[-2] < 1 or not 1 <= q.shape[-1] <= C.MAX_HEAD_DIM:
        raise ValueError(
            f"q has {q.shape[-2]} heads of dim {q.shape[-1]}; there must be a head, of dim 1 to "
            f"{C.MAX_HEAD_DIM}"
        )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    ids: Tensor,
    sizes: Tensor,
    dropout_p: float,
    scale: float | None,
    backend: str,
    distinct_ids: bool = False,
) -> Tensor:
    """What both public entries share, once shapes are checked."""
    device = q.device.type
    if _has_autocast(device) and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        q, k, v = (x if x.dtype == torch.float64 else x.to(dtype) for x in (q, k, v))
    if k.dtype != q.dtype or v.dtype != q.dtype:
        raise TypeError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, not {dropout_p}")
    backend = choose(backend, device, q.dtype)
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    seed = draw_seed(q.device) if dropout_p > 0 else None
    if backend == "reference":
        return packed_attention(q, k, v, table, ids, sizes, seed, dropout_p, scale)
    return run_attention(
        q, k, v, table, ids, sizes, seed, float(dropout_p), scale, distinct_ids, backend
    )


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    batch: GraphBatch,
    dropout_p: float = 0.0,
    scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """`dropout(softmax(scale * q.k + table[relation])) v` within each graph of the batch.

    q, k, v and the result are [batch.num_tokens, heads, head_dim]; `table` is
    [batch.num_relations, heads]. `-inf` in the table masks a relation, and a query with every key
    masked gives zeros. `scale` defaults to head_dim^-0.5. `backend` is "auto", "cpu", "triton" or
    "reference"; a named backend never falls back.
    """
    check_is_batch(batch)
    check_operands("tokens, heads, head_dim", q, k, v, "table", table)
    ids = batch.relation_ids
    if q.shape[0] != batch.num_tokens:
        raise ValueError(f"q has {q.shape[0]} tokens, but the batch has {batch.num_tokens}")
    if table.shape != (batch.num_relations, q.shape[1]):
        raise ValueError(
            f"table must be [relations, heads] = [{batch.num_relations}, {q.shape[1]}], "
            f"not {list(table.shape)}"
        )
    if ids.device != q.device:
        raise ValueError(f"the batch is on {ids.device}, but q is on {q.device}")
    if ids.dtype not in (torch.uint16, torch.int32):
        raise TypeError(f"relation_ids must be uint16 or int32, not {ids.dtype}")
    return attend(q, k, v, table, ids, batch.sizes, dropout_p, scale, backend)
