"""Finds fusable sites in an FX graph. Nothing here knows of kernels."""
