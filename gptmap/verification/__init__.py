"""The proof behind `verify`, and its gates. It knows no family: each describes its own graph in `graph.py`.

It imports no table and no geometry, and that independence from the converter is the proof.
"""
