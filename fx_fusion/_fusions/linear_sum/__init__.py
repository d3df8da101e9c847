"""Adapters that accumulate in their base layer's matmul."""
