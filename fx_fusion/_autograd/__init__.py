"""Training: sites are found before autograd runs, and their ops have gradients."""
