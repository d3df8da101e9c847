"""What autograd leaves beside a kernel, taken into that kernel's ends."""
