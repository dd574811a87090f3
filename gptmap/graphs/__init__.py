"""The building blocks of gptmap's own forward passes, which imitate Graphcore's graphs in numpy.

An application's `graph.py` divides its forward pass into *stages*, such as the embedding or one layer. Each stage
computes on the sharded variables, names the transformers module that it must agree with, and says where each of the
source's elements belongs. Nothing here imports the converter's rules for sharding, so `verify` cannot repeat a mistake
in them.
"""
