"""The optional C kernel, and the code that builds and loads it. Without the kernel, gptmap is only slower."""
