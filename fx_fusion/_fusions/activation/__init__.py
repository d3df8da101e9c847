"""Activations and gates in front of a quantiser."""
