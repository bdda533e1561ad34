"""Graphormer's structural encodings: the token embeddings and the bias table."""
