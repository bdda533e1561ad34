"""Residual sums, LayerNorm and activations, each fused with its bias and dropout."""
