"""What the finders around convolutions share."""
