from utils.simple_parsing_tools import Config


class DollyConfig(Config):
    defaults = tuple({}.items())
