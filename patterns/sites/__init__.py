"""What a finder is given, and what it hands on."""
