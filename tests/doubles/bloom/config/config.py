from utils.simple_parsing_tools import Config


class BloomConfig(Config):
    defaults = tuple({"execution.memmap_dir": None}.items())
