"""Limits on input, checked before it is parsed or expanded. GPT-3 175B's needs are in the comments."""

from numbers import Real
from typing import Any

from gptmap.errors import GptmapError

HEADER_BYTES = 8 * 2**20  # 0.15 MB; holds for configs and indexes too
LAYERS = 1024  # 96
HEADS = 4096  # 96
CLASSES = 2**16
JOBS = 1024
DIMENSION = 2**24  # 50,257
VARIABLES = 2**16  # 4,627 with optimizer state


def enforce(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise GptmapError(f"{what} is {found:,}, beyond gptmap's limit of {limit:,}.")


def whole(value: Any) -> Any:
    """numpy's integers, and the 2.0 that some JSON writers make of 2, as int. Anything else stays as it is."""
    is_whole = isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0
    return int(value) if is_whole else value


def check_size(what: str, value: object, limit: int) -> int:
    number = whole(value)
    if type(number) is not int or number < 1:
        raise GptmapError(f"{what} is {value!r}; it must be a positive whole number.")
    enforce(what, number, limit)
    return number
