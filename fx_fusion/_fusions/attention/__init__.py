"""Attention to an aligned number of keys and to the rest, and the merge of the two."""
