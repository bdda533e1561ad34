"""The fused operations, and the choice of the kernel that runs them. Internal."""
