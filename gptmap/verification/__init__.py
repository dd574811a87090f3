"""The checks that `verify` makes. They work for every family, through the family's own `graph.py`.

They import neither the converter's tables nor its geometry, so they cannot repeat its mistakes.
"""
