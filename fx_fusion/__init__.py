"""Fused norms, RoPE, AdaLN, GELU and quantisers for unmodified models.

    torch.compile(model, backend="fx_fusion")

Importing this package defines the ops in `torch.ops.fx_fusion`, and changes no compilation.
"""

import importlib as _importlib
import os as _os
import pkgutil as _pkgutil

from fx_fusion import _config, _fusions, ops
from fx_fusion._compare.compare import compare, compare_training
from fx_fusion._compiler.compilation import join_plain_compile as _join_plain_compile
from fx_fusion._compiler.explain import explain
from fx_fusion._compiler.inplace import inplace_map, register_inplace
from fx_fusion._compiler.passes import options
from fx_fusion._config import config

__all__ = [
    "compare",
    "compare_training",
    "config",
    "explain",
    "inplace_map",
    "ops",
    "options",
    "register_inplace",
]

for _module in _pkgutil.walk_packages(_fusions.__path__, f"{_fusions.__name__}."):
    _importlib.import_module(_module.name)  # which defines its ops, and registers its fusions

_config.on_enabled[:] = [_join_plain_compile]
if _os.environ.get("FX_FUSION") == "1":
    config.enabled = True
