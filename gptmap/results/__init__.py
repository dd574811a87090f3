"""What the public functions return, and the text that each result prints as."""
