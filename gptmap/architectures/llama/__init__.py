"""The description of Graphcore's Llama application, and of the model types that run on it."""
