"""The description of Graphcore's GPT-J application."""
