"""What lies between two convolutions: sums, norms, activations, cached frames and padding."""
