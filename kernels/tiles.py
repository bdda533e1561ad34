"""Tile sizes and launch settings. They depend on dtype and head dim, never on a graph's size."""

from typing import Any

import torch

# `tl.dot` needs 16 along every axis. Rows of ids padded to 16 also load as whole vectors.
SMALLEST_TILE = 16
# The most pairs whose score gradients exist at once, for each head.
CHUNK_PAIRS = 1 << 22
# The most pairs that one program sums for the table's gradient.
PIECE_PAIRS = 128

_WARPS = {16: 1, 32: 2, 64: 4}


def padded(size: int) -> int:
    return max(SMALLEST_TILE, 1 << (size - 1).bit_length())


def largest_tile(dtype: torch.dtype, head_dim: int) -> int:
    """Graphs up to this size take one tile, and larger ones are cut into such tiles."""
    return 64 if dtype != torch.float32 and head_dim <= 32 else 32


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    allowed = matmul.allow_tf32 if precision is None else precision == "tf32"
    return bool(allowed) and torch.version.hip is None


def settings(q: torch.Tensor, tile: int) -> dict[str, Any]:
    """The compile-time arguments that all attention kernels share."""
    _, heads, head_dim = q.shape
    wide = q.dtype == torch.float32 or head_dim > 32
    # Without a stated limit, NVIDIA's assembler spills a little to fit one more block per core.
    registers = {"maxnreg": 255} if torch.version.hip is None else {}
    return {
        **registers,
        "HEADS": heads,
        "DIM": head_dim,
        "WIDTH": padded(head_dim),
        "TILE": tile,
        "PRECISION": "tf32" if q.dtype == torch.float32 and _allows_tf32() else "ieee",
        "num_warps": _WARPS[tile] * (2 if wide else 1),
        "enable_fp_fusion": True,
        "num_stages": 1 if wide else 2,
    }
