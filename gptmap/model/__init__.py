"""The types that describe a model family, its sharding, and an unsharded model. Nothing here opens a file."""
