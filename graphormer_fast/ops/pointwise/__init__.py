"""The steps between a layer's matmuls, each fused with its dropout, on [rows, width] tensors."""
