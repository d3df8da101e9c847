from fx_fusion import _library
