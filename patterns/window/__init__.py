"""What lies between two convolutions."""
