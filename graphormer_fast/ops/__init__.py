"""The fused operators, and the choice of the backend that runs them. Internal.

In an operator's folder, definition.py has its inputs, shapes and reference implementation. cpu.py
and triton.py each register that backend's kernels, and say which inputs those cannot take.
"""
