"""The specification: Graphormer on dense, padded tensors, written to be read.

Nothing here uses the extension or a kernel. The paths need numba.
"""

from .batching import dense_batch
from .model import DenseGraphormer

__all__ = ["DenseGraphormer", "dense_batch"]
