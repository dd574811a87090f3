"""Llama, with grouped key-value heads or without."""
