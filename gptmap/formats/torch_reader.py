"""Reading torch's files without torch. Nothing that a file names is imported, called or run."""

from __future__ import annotations

from dataclasses import dataclass

from gptmap import limits
from gptmap.formats.inert_pickle import Placeholder, placeholder_for
from gptmap.formats.source_file import SourceFile
from gptmap.formats.torch_archive import Saved, open_saved
from gptmap.formats.torch_pickle import View
from gptmap.formats.torch_views import lazy_tensor

__all__ = ["Placeholder", "Unpickled", "read_torch"]

INTEGER_BITS = 256  # twice a random generator's state


@dataclass(frozen=True)
class Unpickled:
    """`content` is a finite tree of dicts, lists and tuples.

    Its leaves are numbers, strings, None, placeholders, and lazy tensors that are named by their paths.
    `placeholders` has the distinct names of the placeholders, sorted.
    """

    content: object
    placeholders: tuple[str, ...]


def read_torch(file: SourceFile) -> Unpickled:
    """Read a zip or pre-1.6 file's structure. The tensors' values are read, and checked, when they are asked for."""
    try:
        saved = open_saved(file)
        tree = _Tree(saved, str(file.path))
        content = tree.unfold(saved.content, ())
    finally:  # a change explains any other failure
        file.check_unchanged()
    return Unpickled(content, tuple(sorted(tree.placeholders)))


class _Tree:
    """Unfolds what a pickle made, which may share values and contain itself, into a tree within the limits."""

    def __init__(self, saved: Saved, where: str) -> None:
        self.placeholders: set[str] = set()
        self._saved, self._where = saved, where
        self._ancestors: set[int] = set()
        self._values = self._tensors = self._name_characters = 0

    def unfold(self, value: object, path: tuple[object, ...]) -> object:
        self._count(value)
        if isinstance(value, View):
            return self._tensor(value, path)
        if not isinstance(value, (dict, list, tuple)) or id(value) in self._ancestors:
            return self._leaf(value)
        self._ancestors.add(id(value))
        limits.enforce(f"The depth of nesting in {self._where}", len(self._ancestors), limits.NESTING)
        unfolded: object
        if isinstance(value, dict):
            items = {self._key(key): self.unfold(item, (*path, key)) for key, item in value.items()}
            unfolded = type(value)(items)  # a Counter stays one
        else:
            unfolded = type(value)([self.unfold(item, (*path, index)) for index, item in enumerate(value)])
        self._ancestors.remove(id(value))
        return unfolded

    def _count(self, value: object) -> None:
        self._values += 1 + (len(value) // limits.CHARACTERS_PER_VALUE if isinstance(value, str) else 0)
        if self._values > limits.PICKLE_VALUES:
            limits.enforce(f"The number of values in {self._where}", self._values, limits.PICKLE_VALUES)

    def _key(self, key: object) -> object:
        return self._leaf(key) if isinstance(key, Placeholder) else self.unfold(key, ())

    def _leaf(self, value: object) -> object:
        is_integer = isinstance(value, int) and value.bit_length() <= INTEGER_BITS
        if value is None or is_integer or isinstance(value, (str, float)):
            return value
        name = placeholder_for(value).name
        self.placeholders.add(name)
        return Placeholder(name)

    def _tensor(self, view: View, path: tuple[object, ...]) -> object:
        name = ".".join(key.name if isinstance(key, Placeholder) else str(key) for key in path)
        self._tensors += 1
        self._name_characters += len(name)
        limits.enforce(f"The number of tensors in {self._where}", self._tensors, limits.VARIABLES)
        limits.enforce(f"The length of all names in {self._where}", self._name_characters, limits.HEADER_BYTES)
        return lazy_tensor(name, view, self._saved)
