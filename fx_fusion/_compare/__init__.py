"""`fx_fusion.compare`: stock Inductor against us, on the user's own model and card."""
