"""Move GPT-2 and GPT-J weights between Hugging Face and tensor-parallel PopXL sessions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, List

from gptmap.errors import GptmapError, GptmapWarning, MismatchError, MissingKeysError
from gptmap.version import __version__

if TYPE_CHECKING:
    from gptmap.api.exporting import to_hf, to_state_dict
    from gptmap.api.host_session import HostSession
    from gptmap.api.importing import init, to_ipu
    from gptmap.api.inspecting import Inspection, inspect
    from gptmap.api.loading import load_into
    from gptmap.api.resharding import reshard
    from gptmap.api.verifying import verify
    from gptmap.ipu.session import Session
    from gptmap.running.results import Conversion
    from gptmap.verification.result import Verification

__all__ = [
    "Conversion",
    "GptmapError",
    "GptmapWarning",
    "HostSession",
    "Inspection",
    "MismatchError",
    "MissingKeysError",
    "Session",
    "Verification",
    "__version__",
    "init",
    "inspect",
    "load_into",
    "reshard",
    "to_hf",
    "to_ipu",
    "to_state_dict",
    "verify",
]

# Imported at first use, so that `gptmap --help` does not wait for numpy.
_HOMES = {
    "api.exporting": ("to_hf", "to_state_dict"),
    "api.host_session": ("HostSession",),
    "api.importing": ("init", "to_ipu"),
    "api.inspecting": ("Inspection", "inspect"),
    "api.loading": ("load_into",),
    "api.resharding": ("reshard",),
    "running.results": ("Conversion",),
    "api.verifying": ("verify",),
    "verification.result": ("Verification",),
    "ipu.session": ("Session",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("gpt2", "gptj", "presets", "training"):
            return import_module(f"gptmap.{name}")
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"gptmap.{module}"), name)
        raise AttributeError(f"module 'gptmap' has no attribute {name!r}")


def __dir__() -> List[str]:
    return __all__
