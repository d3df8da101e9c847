"""Wide convolutions with fewer products."""
