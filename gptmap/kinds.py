"""The kinds of value that the public functions take."""

import os
from typing import Iterable, Literal, Mapping, Protocol, Sequence, Union, runtime_checkable

from gptmap.errors import GptmapError
from gptmap.spelling import option

Dtype = Literal["float16", "float32"]
ExportDtype = Literal["float16", "bfloat16", "float32"]
FileFormat = Literal["safetensors", "bin"]
PadRows = Literal["mean", "zero"]
Graph = Literal["corrected", "stock"]


@runtime_checkable
class HasStateDict(Protocol):
    """A torch module or optimizer."""

    def state_dict(self) -> Mapping[str, object]: ...


@runtime_checkable
class TransformersConfig(Protocol):
    def to_diff_dict(self) -> Mapping[str, object]: ...


PathLike = Union[str, "os.PathLike[str]"]
ConfigLike = Union[PathLike, Mapping[str, object], TransformersConfig]
# A path or Hub id, a live model or optimizer, or its state dict.
TorchLike = Union[PathLike, HasStateDict, Mapping[str, object]]
Globs = Union[str, Sequence[str]]


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Refuse an option's value unless it is None or one of the choices."""
    allowed = list(choices)
    if value is not None and value not in allowed:
        raise GptmapError(f"{option(name, value)} is not valid: it must be {' or '.join(map(str, allowed))}.")
