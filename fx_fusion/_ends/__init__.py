"""What any kernel can do to a value on its way from memory, or back to it."""
