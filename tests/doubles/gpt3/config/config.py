from utils.simple_parsing_tools import TRAINING, Config


class GPTConfig(Config):
    defaults = tuple(
        {
            **TRAINING,
            "execution.tensor_parallel_1": 1,
            "execution.test_mode": False,
            "checkpoint.memmap_dir": None,
        }.items()
    )
