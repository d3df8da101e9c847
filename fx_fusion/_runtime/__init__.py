"""Specialises, compiles and launches the kernels in `csrc/`. Nothing here knows of FX."""
