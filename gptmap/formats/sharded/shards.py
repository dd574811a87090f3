"""What a folder of shards holds, whatever its format: tensors and plain values under dotted keys."""

from __future__ import annotations

import filecmp
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence

from gptmap.errors import GptmapError
from gptmap.formats.source_file import SourceFile, read_at
from gptmap.formats.stored import LazyArray

# What stands before these in a key is the name of an optimizer.
OPTIMIZER_KEY = re.compile(r"(?P<root>(?:.*?\.)??)(?:param_groups(?:\..+)?|state\..+\.exp_avg)")
# torchtitan saves these beside the weights, which have no prefix there.
BOOKKEEPING = ("train_state.", "dataloader.", "lr_scheduler.")
SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Shards:
    """One sharded save, of which only the headers have been read.

    Attributes:
        folder: Where the shards are.
        files: Every file that belongs to the save.
        tensors: The whole tensors, by their dotted keys.
        values: For each key that is no tensor, a function that reads its value.
        paths: For each dotted key, its separate parts, if the save records them.
        vetted_metadata: The pickle in `.metadata`, if there is one and it names only the format's own classes.
        records_shapes: Whether the save states each tensor's whole shape. If not, a missing last file is not noticed
            here.
    """

    folder: Path
    files: tuple[SourceFile, ...]
    tensors: Mapping[str, LazyArray]
    values: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    paths: Mapping[str, Sequence[object]] = field(default_factory=dict)
    vetted_metadata: bytes | None = None
    records_shapes: bool = True

    @property
    def optimizer_roots(self) -> list[str]:
        """The prefix of each optimizer's keys."""
        matches = map(OPTIMIZER_KEY.fullmatch, (*self.tensors, *self.values))
        return sorted({match["root"] for match in matches if match})

    def state_dict(self) -> dict[object, Any]:
        """Return the tensors that are not the optimizer's, nested as they were saved."""
        others = [root + part for root in self.optimizer_roots for part in ("state.", "param_groups.")]
        tree: dict[object, Any] = {}
        for key, tensor in self.tensors.items():
            if not key.startswith((*others, *BOOKKEEPING)):
                *branches, leaf = self.paths.get(key) or (key,)
                tree.setdefault(".".join(map(str, branches)), {})[leaf] = tensor
        return {**tree.pop("", {}), **tree}

    def optimizer(self) -> dict[str, object]:
        """Return the optimizer's state dict, in which parameters are known by their names."""
        roots = self.optimizer_roots
        if len(roots) != 1:
            contents = f"{len(roots)} optimizers, under {', '.join(roots)}" if roots else "no optimizer."
            raise GptmapError(f"{self.folder} holds {contents}")
        groups_key = f"{roots[0]}param_groups"
        groups = (
            self.values[groups_key]() if groups_key in self.values else _as_groups(self._by_owner(f"{groups_key}."))
        )
        return {"state": self._by_owner(f"{roots[0]}state."), "param_groups": groups}

    def _by_owner(self, prefix: str) -> dict[str, dict[str, object]]:
        """Turn flat keys such as "state.0.step" into nested dicts, for the keys that start with this prefix."""
        fields: dict[str, dict[str, object]] = {}
        for key in (*self.tensors, *self.values):
            if key.startswith(prefix):
                owner, _, name = key[len(prefix) :].rpartition(".")
                fields.setdefault(owner, {})[name] = self.tensors[key] if key in self.tensors else self.values[key]()
        return fields


def _as_groups(settings: Mapping[str, Mapping[str, object]]) -> list[Mapping[str, object]]:
    """Rebuild an optimizer's param_groups from a distributed checkpoint.

    Most programs save each group under its number. torchtitan saves a group's settings again for each parameter.
    """
    if all(owner.isdecimal() for owner in settings):
        return [settings[number] for number in sorted(settings, key=int)]
    groups: dict[str, dict[str, Any]] = {}
    for name, own in settings.items():
        plain = {key: value.read().tolist() if isinstance(value, LazyArray) else value for key, value in own.items()}
        groups.setdefault(repr(sorted(plain.items())), {**plain, "params": []})["params"].append(name)
    return list(groups.values())


def check_ranks_differ(files: Iterable[SourceFile]) -> None:
    """Refuse two ranks' files that have the same bytes, since one is then a copy of the other."""
    first_with: dict[tuple[int, bytes], SourceFile] = {}
    for file in files:
        sample = bytearray(min(SAMPLE_BYTES, file.size // 2))
        with file.open() as stream:
            read_at(stream, file.size // 2, memoryview(sample))
        other = first_with.setdefault((file.size, bytes(sample)), file)
        if other is not file and any(sample) and filecmp.cmp(other.path, file.path, shallow=False):
            raise GptmapError(
                f"{file.path} is a copy of {other.path.name}, so one rank is repeated and another missing."
            )


def missing_file(path: Path) -> GptmapError:
    return GptmapError(
        f"{path} is missing, so the checkpoint is incomplete. Copy the files of all ranks into one folder."
    )
