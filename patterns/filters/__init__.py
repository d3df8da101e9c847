"""Convolutions that can do the same with less work."""
