"""QK norm and RoPE."""
