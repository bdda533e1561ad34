"""The token embeddings and the bias table."""
