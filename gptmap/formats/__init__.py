"""Files: reading arrays from them, laying them out, committing them. Nothing here knows a model."""
