"""What the ops in `torch.ops.fx_fusion` are built from."""
