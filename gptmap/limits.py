"""Limits on the sizes of configs, headers and models, which keep a damaged file from filling the memory.

The comments give the size for GPT-3 175B, for comparison.
"""

import math
from numbers import Real

from gptmap.errors import GptmapError

HEADER_BYTES = 8 * 2**20  # 0.15 MB; holds for configs and indexes too
LOG_BYTES = 2**30  # a Trainer's state has 200 bytes for each step that it logged
LAYERS = 1024  # 96
HEADS = 4096  # 96
CLASSES = 2**16
JOBS = 1024
REPLICAS = 4096
DIMENSION = 2**24  # 50,257
VARIABLES = 2**16  # 4,627 with optimizer state
NESTING = 64  # 4; the depth of containers in a torch or YAML file
PICKLE_STEPS = 2**21  # about 30 for each tensor
PICKLE_VALUES = 2**20  # a shared value counts each time it occurs
PICKLE_NAMES = 4096  # of classes and functions
SHARD_METADATA_BYTES = 2**27  # 58 MB for 6B weights and their Adam state from 512 ranks
YAML_BYTES = 2**20  # 6 kB
YAML_VALUES = 2**16  # with aliases and merges expanded
YAML_CHARACTERS = 2**15  # of one value
RECIPE_VALUES = 2**10  # a recipe has under 100
CHARACTERS_PER_VALUE = 64  # a long text counts as several values


def enforce(what: str, actual: int, limit: int) -> None:
    if actual > limit:
        raise GptmapError(f"{what} is {actual:,}, beyond gptmap's limit of {limit:,}.")


def whole(value: object) -> object:
    """Convert a whole number of any numeric type, such as 2.0, to an int. Return any other value unchanged."""
    if isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0:
        return math.floor(value)
    return value


def check_size(what: str, value: object, limit: int) -> int:
    """Return a value as an int, after checking that it is a positive whole number within the limit."""
    number = whole(value)
    if type(number) is not int or number < 1:
        raise GptmapError(f"{what} is {value!r}; it must be a positive whole number.")
    enforce(what, number, limit)
    return number
