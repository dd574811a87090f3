"""What a family is described in, shard geometry, and the logical model. Nothing here opens a file."""
