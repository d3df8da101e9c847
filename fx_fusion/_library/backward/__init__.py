"""The backward ops, and the gradients of the forward ops. Importing this package defines them."""

from fx_fusion._library.backward import activation, adaln, norm_rope

__all__ = ["activation", "adaln", "norm_rope"]
