"""Proves what an element of a tensor is, for all of its positions at once."""
