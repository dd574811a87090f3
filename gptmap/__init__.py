"""Move language-model weights between Hugging Face and tensor-parallel PopXL sessions, both ways."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, List

from gptmap.errors import GptmapError, GptmapWarning, MismatchError, MissingKeysError
from gptmap.version import __version__

if TYPE_CHECKING:
    from gptmap.api.diff import diff
    from gptmap.api.host_session import HostSession
    from gptmap.api.init import init
    from gptmap.api.inspect import inspect
    from gptmap.api.load_into import load_into
    from gptmap.api.plan import plan
    from gptmap.api.rescale import rescale
    from gptmap.api.reshard import reshard
    from gptmap.api.run import run
    from gptmap.api.to_hf import to_hf
    from gptmap.api.to_ipu import to_ipu
    from gptmap.api.to_state_dict import to_state_dict
    from gptmap.api.verify import verify
    from gptmap.api.widen import widen
    from gptmap.ipu.session import Session
    from gptmap.launcher.launch import launch
    from gptmap.results.conversion import Conversion
    from gptmap.results.difference import Difference
    from gptmap.results.inspection import Inspection
    from gptmap.results.launch import Launch
    from gptmap.results.plan import Plan
    from gptmap.results.run import Run
    from gptmap.results.series import Series
    from gptmap.results.verification import Verification

__all__ = [
    "Conversion",
    "Difference",
    "GptmapError",
    "GptmapWarning",
    "HostSession",
    "Inspection",
    "Launch",
    "MismatchError",
    "MissingKeysError",
    "Plan",
    "Run",
    "Series",
    "Session",
    "Verification",
    "__version__",
    "diff",
    "init",
    "inspect",
    "launch",
    "load_into",
    "plan",
    "rescale",
    "reshard",
    "run",
    "to_hf",
    "to_ipu",
    "to_state_dict",
    "verify",
    "widen",
]

# Imported at first use, so that the command line's help does not wait for numpy.
_HOMES = {
    "Conversion": "results.conversion",
    "Difference": "results.difference",
    "HostSession": "api.host_session",
    "Inspection": "results.inspection",
    "Launch": "results.launch",
    "Plan": "results.plan",
    "Run": "results.run",
    "Series": "results.series",
    "Session": "ipu.session",
    "Verification": "results.verification",
    "diff": "api.diff",
    "init": "api.init",
    "inspect": "api.inspect",
    "launch": "launcher.launch",
    "load_into": "api.load_into",
    "plan": "api.plan",
    "rescale": "api.rescale",
    "reshard": "api.reshard",
    "run": "api.run",
    "to_hf": "api.to_hf",
    "to_ipu": "api.to_ipu",
    "to_state_dict": "api.to_state_dict",
    "verify": "api.verify",
    "widen": "api.widen",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(import_module(f"gptmap.{_HOMES[name]}"), name)
        if name.isidentifier() and not name.startswith("_") and find_spec(f"gptmap.{name}"):  # such as a drop-in module
            return import_module(f"gptmap.{name}")
        raise AttributeError(f"module 'gptmap' has no attribute {name!r}")


def __dir__() -> List[str]:
    return __all__
