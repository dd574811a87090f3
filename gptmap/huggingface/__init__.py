"""Reading and writing Hugging Face models.

`source.py` opens a model: it finds the files, reads their headers, picks the model's tensors and merges any adapter.
`key_check.py` checks the tensors against the family's table, and `assembly.py` makes the logical model of them.
"""
