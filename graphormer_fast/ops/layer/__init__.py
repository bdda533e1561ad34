"""The encoder layer: a group of layers as one fused operator, or each layer step by step."""
