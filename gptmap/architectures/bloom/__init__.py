"""The description of Graphcore's BLOOM application."""
