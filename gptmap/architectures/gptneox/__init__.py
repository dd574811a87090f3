"""The description of Graphcore's Dolly application, which runs GPT-NeoX models such as Dolly and Pythia."""
