"""The Triton kernels. Internal: use `attention`. docs/triton.md describes them."""
