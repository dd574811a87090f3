"""T5 version 1.1, and Flan-T5."""
