"""The logical model, and the machinery that runs a plan: casts, transposes, threads and ranks."""
