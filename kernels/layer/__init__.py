"""Whole encoder layers: the kernels of attention/ and pointwise/ between torch's matmuls."""
