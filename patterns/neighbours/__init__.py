"""The casts and sums beside a kernel's call."""
