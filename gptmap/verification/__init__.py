"""The tensor-parallel forward pass behind `verify`.

It imports no table and no geometry, and spells every name itself: that independence is the proof.
"""
