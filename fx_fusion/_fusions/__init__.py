"""The fusions. Nothing outside a fusion's own files knows its kinds, its form or its op."""

from typing import Any

from fx_fusion._fusions.adaln import AdaLNFusion
from fx_fusion._fusions.concat import ConcatFusion
from fx_fusion._fusions.fusion import Fusion
from fx_fusion._fusions.linear_gelu import LinearGeluFusion
from fx_fusion._fusions.linear_sum import LinearSumFusion
from fx_fusion._fusions.norm_rope import NormRopeFusion
from fx_fusion._fusions.quantise import QuantiseFusion

# They find and decide in this order, and each sees what those before it have taken.
FUSIONS: list[Fusion[Any]] = [
    LinearSumFusion(),
    NormRopeFusion(),
    AdaLNFusion(),
    QuantiseFusion(),
    ConcatFusion(),
    LinearGeluFusion(),
]
