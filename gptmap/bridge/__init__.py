"""Code that the public functions share, and that uses both the `huggingface` and the `ipu` packages."""
