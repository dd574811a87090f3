"""GPT-NeoX: Dolly and Pythia."""
