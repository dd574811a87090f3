"""Reading and writing PopXL checkpoints and live sessions."""
