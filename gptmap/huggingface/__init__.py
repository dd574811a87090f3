"""Hugging Face's side, as a source and as a destination.

A source flows down once, in `source.py`: locate, read headers, select, regularise, merge an adapter. `state_dict.py`
then holds it against the family's table, and makes it the logical model.
"""
