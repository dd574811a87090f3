"""Hugging Face's side: files, the Hub and live models as sources and destinations."""
