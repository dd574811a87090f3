"""BLOOM's tensors as transformers saves them."""

from gptmap.model.conventions import Conventions, HeadTie


class BloomConventions(Conventions):
    prefix = "transformer."
    tie = HeadTie.IN_GRAPH
