"""Times fx_fusion beside stock `torch.compile`. See `python -m benchmarks --help`."""
