"""What can be a kernel's source or sink: scales, activations, quantisers and column sums."""
