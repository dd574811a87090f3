"""Decoding the tensors and storages in a torch pickle, without importing or calling anything that it names."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pickle import UnpicklingError
from typing import Callable

import numpy as np

from gptmap.formats.inert_pickle import InertUnpickler, PickleBytes, Placeholder

STORAGE_DTYPES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.ComplexFloatStorage": "complex64",
}
# Storages that count only as bytes: untyped ones, and those of quantised tensors.
OPAQUE_DTYPES = {
    "torch.storage.UntypedStorage": "uint8",
    "torch.storage._UntypedStorage": "uint8",
    "torch.QInt32Storage": "int32",
    **dict.fromkeys(("torch.QInt8Storage", "torch.QUInt8Storage"), "uint8"),
    **dict.fromkeys(("torch.QUInt4x2Storage", "torch.QUInt2x4Storage"), "uint8"),
}
TENSOR_DTYPES = {f"torch.{name}": name for name in (*STORAGE_DTYPES.values(), "uint16", "uint32", "uint64")}
NUMBER_CODE = re.compile(r"b1|[iu][1248]|f[248]")
NUMBER_BYTES = 8
STORAGE_KEY_CHARACTERS = 256  # torch's are numbers
MOST_ELEMENTS = 2**59  # numpy counts their bytes in 63 bits
MAX_RANK = 64  # torch's own


@dataclass(frozen=True, eq=False)
class Storage(Placeholder):
    """A reference to the raw data behind torch tensors: `count` elements, stored in the file under the name `key`.

    `start` is an offset into that data. Only files from before torch 1.6 have one.
    """

    key: str
    dtype: str
    count: int
    start: int = 0


@dataclass(frozen=True, eq=False)
class TensorView(Placeholder):
    """A tensor, described as a view of a storage. Its offset and strides are in elements, not bytes."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    negated: bool
    conjugated: bool


@dataclass(frozen=True, eq=False)
class _NumberType(Placeholder):
    """A pickled numpy dtype. The pickle gives its byte order separately, after creating it."""

    code: str
    state: dict[str, bool] = field(default_factory=dict)

    def take_state(self, state: object) -> None:
        self.state["big_endian"] = isinstance(state, tuple) and state[1:2] == (">",)


class TorchUnpickler(InertUnpickler):
    """A safe unpickler that understands torch's tensors, storages and ordered dicts."""

    def __init__(self, pickles: PickleBytes, where: str) -> None:
        super().__init__(pickles, where)
        self.storages: dict[str, Storage] = {}

    def persistent_load(self, identity: object) -> Placeholder:
        if not isinstance(identity, tuple) or not 4 <= len(identity) <= 6 or not isinstance(identity[1], Placeholder):
            raise UnpicklingError("its pickle refers to what is no storage")
        if identity[0] == "module":
            return identity[1]
        _, kind, key, _device, count, *view = identity
        dtype = _dtype_of(kind.name)
        if not isinstance(key, str) or len(key) > STORAGE_KEY_CHARACTERS or not _is_count(count):
            raise UnpicklingError("its pickle describes a storage wrongly")
        storage = Storage(kind.name, key, dtype, count)
        first = self.storages.setdefault(key, storage)
        if first.count != count or (count and first.dtype != dtype):
            raise UnpicklingError("its pickle describes one storage in two ways")
        if not view or view[0] is None:
            return storage
        _, start, length = view[0]
        if not _is_count(start) or not _is_count(length) or start + length > count:
            raise UnpicklingError("a view leaves its storage")
        return Storage(kind.name, key, dtype, length, start)

    def call(self, name: str, arguments: tuple[object, ...]) -> object:
        if name in ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"):
            function, _subclass, inner, _state = arguments
            if not isinstance(function, Placeholder) or not isinstance(inner, tuple):
                raise UnpicklingError("its pickle describes a tensor subclass wrongly")
            name = function.name
            arguments = inner
            self.spend(len(arguments))
        if name in ("collections.OrderedDict", "collections.defaultdict", "collections.Counter"):
            return self._mapping(name, arguments[0] if arguments else None)
        result = MEANINGS[name](*arguments) if name in MEANINGS else None
        return Placeholder(name) if result is None else result

    def _mapping(self, name: str, initial: object) -> dict[object, object]:
        mapping: dict[object, object] = Counter() if name == "collections.Counter" else {}  # type: ignore[assignment]
        # Python 2 passed an OrderedDict's items as an argument, as a Counter still does.
        if isinstance(initial, (list, dict)):
            self.spend(len(initial))
            for key, value in initial.items() if isinstance(initial, dict) else initial:
                self.set_items(mapping, (key, value))
        return mapping


def _dtype_of(storage_type: str) -> str:
    name = storage_type.replace("torch.cuda.", "torch.")
    dtype = STORAGE_DTYPES.get(name) or OPAQUE_DTYPES.get(name)
    if dtype is None:
        raise UnpicklingError(f"it has a storage of the unknown type {storage_type}")
    return dtype


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _view(
    storage: object, dtype: str | None, offset: object, shape: object, strides: object, flags: object
) -> TensorView:
    if not isinstance(storage, Storage) or not isinstance(offset, int) or not isinstance(flags or {}, dict):
        raise UnpicklingError("its pickle describes a tensor wrongly")
    if not isinstance(shape, tuple) or not isinstance(strides, tuple) or not len(shape) == len(strides) <= MAX_RANK:
        raise UnpicklingError("a tensor's shape and strides do not match")
    if not all(map(_is_count, (offset, *shape, *strides))):
        raise UnpicklingError("a tensor's shape, strides or offset are no counts")
    if math.prod(size or 1 for size in shape) >= MOST_ELEMENTS:
        raise UnpicklingError("a tensor has more elements than any array can")
    negated, conjugated = (isinstance(flags, dict) and bool(flags.get(flag)) for flag in ("neg", "conj"))
    return TensorView("torch.Tensor", storage, dtype or storage.dtype, offset, shape, strides, negated, conjugated)


def _tensor(storage: object, offset: object, shape: object, strides: object, *rest: object) -> TensorView:
    """Rebuild a tensor's description. `rest` may hold requires_grad, the hooks and the flags."""
    return _view(storage, None, offset, shape, strides, rest[2] if len(rest) > 2 else None)


def _tensor_with_dtype(storage: object, offset: object, shape: object, strides: object, *rest: object) -> object:
    _requires_grad, _hooks, dtype, *flags = rest
    if not isinstance(dtype, Placeholder):
        raise UnpicklingError("a tensor's dtype is none")
    if dtype.name not in TENSOR_DTYPES:  # float8 and the like, which numpy lacks
        return Placeholder(dtype.name)
    return _view(storage, TENSOR_DTYPES[dtype.name], offset, shape, strides, flags[0] if flags else None)


def _first(value: object, *_: object) -> object:
    return value


def _data_of(tensor: object, *_: object) -> object:
    return tensor if isinstance(tensor, Placeholder) else None


def _instance_of(kind: object = None, *_: object) -> Placeholder | None:
    """Return a placeholder for an object that a pickle asks to create, named after the object's class."""
    return Placeholder(kind.name) if isinstance(kind, Placeholder) else None


def _number_type(code: object, *_: object) -> _NumberType | None:
    return _NumberType("numpy.dtype", code) if isinstance(code, str) and NUMBER_CODE.fullmatch(code) else None


def _number(kind: object, data: object = None) -> object:
    if not isinstance(kind, _NumberType) or not isinstance(data, bytes) or len(data) > NUMBER_BYTES:
        return None
    order = ">" if kind.state.get("big_endian") else "<"
    return np.frombuffer(data, order + kind.code).item()


def _bytes(text: object, encoding: object = None) -> object:
    """A safe replacement for `codecs.encode`, which pickles call to rebuild numpy scalars.

    It does not encode long strings, which could fill the memory.
    """
    if isinstance(text, str) and len(text) <= NUMBER_BYTES and encoding == "latin1":
        return text.encode("latin1")
    return Placeholder("builtins.bytes")


# Each returns None where its arguments make no more than a placeholder.
MEANINGS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": _data_of,
    "torch._utils._rebuild_parameter_with_state": _data_of,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _data_of,
    "torch._utils._rebuild_wrapper_subclass": _instance_of,
    "torch.Size": _first,
    "copyreg._reconstructor": _instance_of,
    "_codecs.encode": _bytes,
    "numpy.dtype": _number_type,
    "numpy.core.multiarray.scalar": _number,
    "numpy._core.multiarray.scalar": _number,
    "numpy.core.multiarray._reconstruct": _instance_of,
    "numpy._core.multiarray._reconstruct": _instance_of,
}
