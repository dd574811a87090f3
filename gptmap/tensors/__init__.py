"""Lazy matrices, and the kernels that move their values."""
