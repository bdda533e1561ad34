"""The encoder layer: as one fused operator, or step by step."""
