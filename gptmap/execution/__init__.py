"""Writing the output of a conversion: threads, MPI, resuming, and moving the finished folder into place."""
