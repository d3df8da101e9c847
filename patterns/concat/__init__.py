"""Concatenations that only move data."""
