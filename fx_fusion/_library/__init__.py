"""The ops in `torch.ops.fx_fusion`. Importing this package defines them."""

from fx_fusion._library import adaln, linear, norm_rope

__all__ = ["adaln", "linear", "norm_rope"]
