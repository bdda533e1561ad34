"""`gf.accelerate`, which runs other code bases' Graphormers on our kernels.

A replaced module returns what the host's own would have at every position, and so do its
gradients. docs/architecture.md explains how.
"""

# Unpickling any part of an accelerated model needs all kinds of replacement to be registered.
from . import caller, layer, pairs  # noqa: F401
