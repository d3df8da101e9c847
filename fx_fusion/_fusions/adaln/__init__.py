"""AdaLN, and the residual sum in front of it."""
