"""Limits on input, checked before it is parsed or expanded. GPT-3 175B's needs are in the comments."""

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
