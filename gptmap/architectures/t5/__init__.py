"""The description of Graphcore's T5 application, which runs T5 1.1, Flan-T5 and mT5."""
