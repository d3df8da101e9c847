"""Attention whose keys could be split."""
