"""The passes that run inside Inductor, and `explain`."""
