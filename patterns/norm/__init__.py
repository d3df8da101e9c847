"""RMS, layer and L2 norms, which several fusions look for."""
