"""The kernels as plain functions, for models that are wired by hand.

They run on CUDA and, as slow references, on the CPU. They work inside `torch.compile` and CUDA
graphs. A name that ends in `_` writes in place. Those that neither do so nor quantise have a
backward.
"""

from fx_fusion.ops._adaln import adaln, adaln_
from fx_fusion.ops._norm_rope import norm_rope, norm_rope_, packed_norm_rope_
from fx_fusion.ops._quantise import quantise

__all__ = ["adaln", "adaln_", "norm_rope", "norm_rope_", "packed_norm_rope_", "quantise"]
