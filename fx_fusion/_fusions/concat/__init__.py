"""Matmuls that write or read the parts of a concatenation."""
