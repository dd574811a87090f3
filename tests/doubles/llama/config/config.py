from utils.simple_parsing_tools import Config


class LlamaConfig(Config):
    defaults = tuple({"execution.use_cache": False}.items())
