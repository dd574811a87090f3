"""Reading a pickle safely: nothing that it names is imported or called, and time and memory are limited.

It builds on the standard library's Python unpickler, whose instructions can be replaced one by one. The C one cannot
be made safe: a few bytes make it allocate gigabytes for its memo, or overflow the stack while it hashes a key.
"""

from __future__ import annotations

import io
import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Sequence, cast

from gptmap import limits

LINE_BYTES = 1024  # of a name, or of a number in decimal, which takes quadratic time to parse
KEY_CHARACTERS = 4096
KEY_PARTS = 8
COLLIDING_KEYS = 64  # tuples and NaNs can all share one hash, so only a dict's first entries keep them
PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
# These reach a registry of the whole process, buffers outside the file, or exist only in the text protocol.
REFUSED = (pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.NEXT_BUFFER, pickle.READONLY_BUFFER, pickle.PUT, pickle.PERSID)

MOST_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class Placeholder:
    """A harmless stand-in for a pickled class, function or object. It keeps only the dotted name."""

    name: str

    def take_state(self, state: object) -> None:
        """Handle the object's pickled attributes, as `__setstate__` would. This base class ignores them."""


class PickleBytes(io.BytesIO):
    """The bytes of one or more pickles, held in memory so that no read can allocate more than their size."""

    steps = 0  # that unpickling has taken so far, in all of them

    def __init__(self, pickled: bytes, most_steps: int | None = None) -> None:
        super().__init__(pickled)
        self.most_steps = most_steps or limits.PICKLE_STEPS

    def readline(self, size: int | None = -1) -> bytes:
        line = super().readline(LINE_BYTES)
        if len(line) == LINE_BYTES:
            raise pickle.UnpicklingError("its pickle has an overlong name or number")
        return line


class InertUnpickler(pickle._Unpickler):
    """An unpickler that never runs code, and returns placeholders in place of objects.

    A subclass can override `call` to support particular classes, such as tensors.
    """

    stack: list[object]
    pop_mark: Callable[[], list[object]]

    def __init__(self, pickles: PickleBytes, where: str) -> None:
        super().__init__(pickles, encoding="utf-8", errors="replace")
        self._pickles = pickles
        self._where = where
        self.names: dict[str, Placeholder] = {}  # every class and function that the pickle has named
        self.dispatch = _Instructions(self)  # type: ignore[misc, assignment]

    def call(self, name: str, arguments: tuple[object, ...]) -> object:
        """Handle a pickle's request to call the function or class `name`. This base class returns a placeholder."""
        return Placeholder(name)

    def spend(self, steps: int) -> None:
        """Count unpickling instructions, and refuse the file once there are too many."""
        taken = self._pickles.steps = self._pickles.steps + steps
        if taken > self._pickles.most_steps:  # the message is too costly to build for each instruction
            limits.enforce(f"The number of pickle instructions in {self._where}", taken, self._pickles.most_steps)

    def find_class(self, module: str, name: str) -> Placeholder:
        if len(module) + len(name) > LINE_BYTES:
            raise pickle.UnpicklingError("its pickle has an overlong name")
        dotted = f"{PYTHON_2_MODULES.get(module, module)}.{name}"
        placeholder = self.names.setdefault(dotted, Placeholder(dotted))
        limits.enforce(f"The number of classes that {self._where} names", len(self.names), limits.PICKLE_NAMES)
        return placeholder

    def set_items(self, target: object, keys_and_values: Sequence[object]) -> None:
        if isinstance(target, Placeholder):
            return
        if not isinstance(target, dict) or len(keys_and_values) % 2:
            raise pickle.UnpicklingError("its pickle has misplaced items")
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2]):
            target[_harmless_key(key, len(target))] = value

    def set_state(self, target: object, state: object) -> None:
        if isinstance(target, Placeholder):
            target.take_state(state)

    def _instantiate(self, function: object, arguments: object) -> None:
        if not isinstance(function, Placeholder) or not isinstance(arguments, (tuple, list)):
            raise pickle.UnpicklingError("its pickle calls what is no function")
        self.spend(len(arguments))
        self.stack.append(self.call(function.name, tuple(arguments)))

    def _pop(self, count: int) -> list[object]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _reduce(self) -> None:
        self._instantiate(*self._pop(2))

    def _reduce_with_keywords(self) -> None:
        self.stack.pop()
        self._reduce()

    def _build(self) -> None:
        state = self.stack.pop()
        self.set_state(self.stack[-1], state)

    def _set_item(self) -> None:
        item = self._pop(2)
        self.set_items(self.stack[-1], item)

    def _set_marked_items(self) -> None:
        items = self.pop_mark()
        self.set_items(self.stack[-1], items)

    def _dict(self) -> None:
        items = self.pop_mark()
        self.stack.append({})
        self.set_items(self.stack[-1], items)

    def _extend(self, values: list[object]) -> None:
        target = self.stack[-1]
        if isinstance(target, list):
            target.extend(values)
        elif not isinstance(target, Placeholder):
            raise pickle.UnpicklingError("its pickle appends to what is no list")

    def _append(self) -> None:
        self._extend(self._pop(1))

    def _append_marked(self) -> None:
        self._extend(self.pop_mark())

    def _set(self) -> None:
        self.stack.append(self.find_class("builtins", "set"))

    def _frozen_set(self) -> None:
        self.pop_mark()
        self.stack.append(self.find_class("builtins", "frozenset"))


class _Instructions:
    """The unpickler's table of opcodes. It replaces the unsafe ones, and counts every use against a limit."""

    def __init__(self, unpickler: InertUnpickler) -> None:
        standard = cast("dict[int, Callable[[InertUnpickler], None]]", pickle._Unpickler.dispatch)
        replaced: dict[bytes, Callable[[InertUnpickler], None]] = {
            pickle.REDUCE: InertUnpickler._reduce,
            pickle.NEWOBJ: InertUnpickler._reduce,
            pickle.NEWOBJ_EX: InertUnpickler._reduce_with_keywords,
            pickle.BUILD: InertUnpickler._build,
            pickle.SETITEM: InertUnpickler._set_item,
            pickle.SETITEMS: InertUnpickler._set_marked_items,
            pickle.DICT: InertUnpickler._dict,
            pickle.APPEND: InertUnpickler._append,
            pickle.APPENDS: InertUnpickler._append_marked,
            pickle.ADDITEMS: InertUnpickler._append_marked,
            pickle.EMPTY_SET: InertUnpickler._set,
            pickle.FROZENSET: InertUnpickler._frozen_set,
            pickle.BYTEARRAY8: standard[pickle.BINBYTES8[0]],  # its own allocates whatever length is claimed
        }
        self._spend = unpickler.spend
        self._actions = {
            code: replaced.get(bytes([code]), action)
            for code, action in standard.items()
            if bytes([code]) not in REFUSED
        }

    def __getitem__(self, code: int) -> Callable[[InertUnpickler], None]:
        if code not in self._actions:
            raise pickle.UnpicklingError(f"its pickle has the unsupported instruction {code:#04x}")
        self._spend(1)
        return self._actions[code]


def placeholder_for(value: object) -> Placeholder:
    return value if isinstance(value, Placeholder) else Placeholder(f"builtins.{type(value).__name__}")


def _harmless_key(key: object, keys_before: int) -> object:
    """Return a dict key unchanged, or a placeholder if hashing it could take unbounded time or stack."""
    if isinstance(key, (tuple, float)) and keys_before >= COLLIDING_KEYS:
        return placeholder_for(key)
    parts = key if isinstance(key, tuple) and len(key) <= KEY_PARTS else (key,)
    return key if all(map(_is_small, parts)) else placeholder_for(key)


def _is_small(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= KEY_CHARACTERS
    if isinstance(value, int):
        return value.bit_length() <= 64  # among longer ones, any number can share a hash
    return value is None or isinstance(value, float)


@dataclass(frozen=True, eq=False)
class PickledInstance(Placeholder):
    """A pickled object that was not built: only its class name, its arguments and its attributes are kept."""

    arguments: tuple[object, ...]
    attributes: dict[object, object] = field(default_factory=dict)

    def take_state(self, state: object) -> None:
        if isinstance(state, dict) and not self.attributes:
            object.__setattr__(self, "attributes", state)  # a copy would let a short pickle fill the memory


class _InstanceUnpickler(InertUnpickler):
    def call(self, name: str, arguments: tuple[object, ...]) -> PickledInstance:
        return PickledInstance(name, arguments)


def read_attributes(path: Path) -> dict[object, object]:
    """Return the attributes of an object that was saved with `torch.save`, such as `TrainingArguments`.

    The result is empty if the file is absent or holds something else.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(member) as file:
                saved = _InstanceUnpickler(PickleBytes(file.read(MOST_BYTES)), str(path)).load()
    except Exception:  # a damaged archive or pickle can raise any kind
        return {}
    return saved.attributes if isinstance(saved, PickledInstance) else {}
