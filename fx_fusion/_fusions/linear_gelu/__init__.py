"""A GELU as the epilogue of its matmul, and its backward."""
