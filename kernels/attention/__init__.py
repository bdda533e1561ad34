"""Attention over packed graphs, with a bias that is looked up per pair."""
