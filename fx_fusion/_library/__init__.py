"""The ops in `torch.ops.fx_fusion`. Importing this package defines them."""

from fx_fusion._library import activation, adaln, backward, linear, norm_rope

__all__ = ["activation", "adaln", "backward", "linear", "norm_rope"]
