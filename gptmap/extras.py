"""Optional dependencies."""

from importlib.util import find_spec

from gptmap.errors import GptmapError

EXTRA_OF = {"torch": "torch", "transformers": "torch", "omegaconf": "train", "mpi4py": "mpi"}


def require(job: str, *modules: str) -> None:
    """Say which extra to install, unless every module is there. List the module of the widest extra last."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        extra = EXTRA_OF[modules[-1]]
        raise GptmapError(
            f"{job} needs {' and '.join(missing)}.\n"
            f"Install the extra gptmap[{extra}]: in a clone, pip install '.[{extra}]'"
        )
