"""Reading and writing Hugging Face models.

`source.py` opens a model: it finds the files, reads their headers, picks the model's tensors and merges any adapter.
`key_check.py` checks the tensors' names and shapes, and `assembly.py` makes gptmap's unsharded model of them.
"""
