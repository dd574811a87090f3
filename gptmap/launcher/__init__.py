"""Running the scripts of Graphcore's applications with any model, and with their faults mended."""
