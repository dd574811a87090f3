"""PopXL's side: checkpoints and sessions as sources and destinations."""
