"""Hugging Face's side, as a source and as a destination.

A source flows down once, in `source.py`: locate, read headers, select, regularise, merge an adapter. `key_check.py`
then holds it against the family's table, and `assembling.py` makes it the logical model.
"""
