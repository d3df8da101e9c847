"""Every private name of torch's that we use, and every patch of it."""
