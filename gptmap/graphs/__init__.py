"""The building blocks of gptmap's own forward passes, which imitate Graphcore's graphs in numpy.

An application's `graph.py` describes its graph as a list of stages. Each stage computes on the sharded variables, names
the transformers module that it must agree with, and says where each of the source's elements belongs. Nothing here
imports a table or the shard geometry, so a mistake in the converter cannot repeat itself in its proof.
"""
