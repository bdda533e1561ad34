"""The Triton kernels and their launchers, a folder per operator. See docs/gpu.md.

Only options.py and layer/tensors.py can be imported without Triton.
"""
