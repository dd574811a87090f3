"""Running a plan: threads, MPI, resuming and committing."""
