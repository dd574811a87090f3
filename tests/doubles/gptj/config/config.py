from utils.simple_parsing_tools import TRAINING, Config


class GPTJConfig(Config):
    defaults = tuple({**TRAINING, "checkpoint.optim_state": True}.items())
