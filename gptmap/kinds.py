"""The types of the public functions' arguments, and the helpers that check them and pass them on."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING, Any, Iterable, Literal, Mapping, Protocol, Sequence, TypeVar, Union, runtime_checkable

from gptmap.errors import GptmapError, option

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Options = TypeVar("Options", bound="DataclassInstance")
Arguments = Mapping[str, Any]  # a public function's, by name

Dtype = Literal["float16", "float32"]
ExportDtype = Literal["float16", "bfloat16", "float32"]
FileFormat = Literal["safetensors", "bin"]
PadRows = Literal["mean", "zero"]
GraphName = Literal["corrected", "stock"]


@runtime_checkable
class HasStateDict(Protocol):
    """A torch module or optimizer."""

    def state_dict(self) -> Mapping[str, object]: ...


@runtime_checkable
class TransformersConfig(Protocol):
    def to_diff_dict(self) -> Mapping[str, object]: ...


@runtime_checkable
class LiveTokenizer(Protocol):
    def save_pretrained(self, folder: str, /) -> object: ...


PathLike = Union[str, "os.PathLike[str]"]
ConfigLike = Union[PathLike, Mapping[str, object], TransformersConfig]
# A path or Hub id, a live model or optimizer, or its state dict.
TorchLike = Union[PathLike, HasStateDict, Mapping[str, object]]
TokenizerLike = Union[PathLike, LiveTokenizer]
Globs = Union[str, Sequence[str]]
StepChoice = Union[int, Literal["latest"]]


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Refuse an option's value unless it is None or one of the choices."""
    allowed = list(choices)
    if value is not None and value not in allowed:
        raise GptmapError(f"{option(name, value)} is not valid: it must be {' or '.join(map(str, allowed))}.")


def dtype_name(dtype: Any) -> Any:
    """Return the name of a torch or numpy dtype. A string or None is returned unchanged."""
    if dtype is None or isinstance(dtype, str):
        return dtype
    return getattr(dtype, "__name__", str(dtype)).rpartition(".")[2]


def checked_arguments(values: Arguments, *takers: type[DataclassInstance], own: str) -> Arguments:
    """Return a copy of a public function's `locals()`, after checking that the function uses every argument.

    Each must be a field of one of the option dataclasses in `takers`, or be named in `own`.
    """
    taken = {*own.split(), *(field.name for taker in takers for field in dataclasses.fields(taker))}
    if unused := sorted(set(values) - taken):
        raise TypeError(f"Nothing takes the arguments {', '.join(unused)}.")
    return dict(values)


def options_of(kind: type[Options], arguments: Arguments, **others: object) -> Options:
    """Build a dataclass, taking each field from the argument of the same name."""
    fields = {field.name for field in dataclasses.fields(kind)}
    own = {name: value for name, value in arguments.items() if name in fields}
    return kind(**{**own, **others})
