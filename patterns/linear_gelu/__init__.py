"""A linear layer's GELU, and its backward."""
