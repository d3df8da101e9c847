"""Quantisers, and the activations in front of them."""
