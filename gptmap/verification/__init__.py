"""The checks that `verify` makes, by running each family's forward pass from `architectures/`.

They import none of the converter's rules for naming and sharding, so they cannot repeat its mistakes.
"""
