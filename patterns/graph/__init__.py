"""Questions about nodes and their sizes."""
