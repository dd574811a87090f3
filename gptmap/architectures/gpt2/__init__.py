"""The description of Graphcore's GPT-2 and GPT-3 applications."""
