"""Attention with a bias per pair, over packed graphs or padded tensors."""
