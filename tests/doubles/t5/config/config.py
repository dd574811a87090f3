from utils.simple_parsing_tools import TRAINING, Config


class T5Config(Config):
    defaults = tuple(TRAINING.items())
