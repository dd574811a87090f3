"""GPT-2, and GPT-3 in its shape."""
