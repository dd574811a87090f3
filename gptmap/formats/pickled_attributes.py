"""The attributes of one object that torch has saved, such as a run's arguments. Nothing is imported or run."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from gptmap.formats.inert_pickle import InertUnpickler, PickleBytes, Placeholder

MOST_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class Instance(Placeholder):
    """What a pickle says of an object: the arguments that make it, and its attributes."""

    arguments: tuple[object, ...]
    attributes: dict[object, object] = field(default_factory=dict)

    def take_state(self, state: object) -> None:
        if isinstance(state, dict) and not self.attributes:
            object.__setattr__(self, "attributes", state)  # a copy would let a short pickle fill the memory


class _Unpickler(InertUnpickler):
    def call(self, name: str, arguments: tuple[object, ...]) -> Instance:
        return Instance(name, arguments)


def read_attributes(path: Path) -> dict[object, object]:
    """Empty if the file is absent, or holds anything else."""
    try:
        with zipfile.ZipFile(path) as archive:
            member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(member) as file:
                saved = _Unpickler(PickleBytes(file.read(MOST_BYTES)), str(path)).load()
    except Exception:  # a damaged archive or pickle can raise any kind
        return {}
    return saved.attributes if isinstance(saved, Instance) else {}
