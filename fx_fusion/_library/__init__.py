"""The ops in `torch.ops.fx_fusion`. Importing this package defines them."""

from fx_fusion._library import adaln, linear_gelu, norm_rope

__all__ = ["adaln", "linear_gelu", "norm_rope"]
