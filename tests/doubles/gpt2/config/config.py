from utils.simple_parsing_tools import TRAINING, Config


class GPTConfig(Config):
    defaults = tuple({**TRAINING, "inference.mnli_n_classes": 3}.items())
