"""The optional C kernel: its source, building it and loading it. Everything works without it, more slowly."""
