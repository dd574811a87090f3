"""The types that describe a model family and its sharding, and the logical model. Nothing here opens a file."""
