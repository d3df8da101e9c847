"""Convolutions in the form that cuDNN is fastest at."""
