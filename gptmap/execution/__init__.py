"""Carrying out a planned conversion: threads, MPI, resuming, and committing the output."""
