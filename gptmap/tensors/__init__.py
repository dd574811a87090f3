"""Matrices that are read only when needed, and the loops that cast and copy their values."""
