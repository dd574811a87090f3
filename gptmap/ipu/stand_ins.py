"""Stand-ins for popxl's variables and popxl-addons' trees, as strict as the real ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np


@dataclass(frozen=True)
class HostDtype:
    name: str

    def as_numpy(self) -> type[np.generic]:
        return np.dtype(self.name).type


@dataclass(frozen=True)
class HostGrouping:
    assignment: list[int]  # the row of the variable that each replica gets


@dataclass(frozen=True, eq=False)
class HostVariable:
    name: str
    shape_on_host: tuple[int, ...]
    dtype: HostDtype
    replica_grouping: HostGrouping | None = None  # only where it shows the graph


class HostTree:
    """Values under dotted names. `tree.fwd`, `tree["fwd"]` and `"fwd" in tree` work; length and iteration do not."""

    __iter__ = None

    def __init__(self, leaves: Mapping[str, Any]) -> None:
        self._leaves = dict(leaves)

    def to_dict(self) -> dict[str, Any]:
        return dict(self._leaves)

    def __contains__(self, key: str) -> bool:
        return any(name == key or name.startswith(f"{key}.") for name in self._leaves)

    def __getitem__(self, key: str | int) -> Any:
        key, prefix = str(key), f"{key}."
        if key not in self:
            raise KeyError(key)
        if key in self._leaves:
            return self._leaves[key]
        return HostTree({name[len(prefix) :]: leaf for name, leaf in self._leaves.items() if name.startswith(prefix)})

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self:
            raise AttributeError(key)
        return self[key]
