"""Reading and writing safetensors files.

The safetensors library is not used here. It cannot move a tensor a few rows at a time, and it maps the file into
memory, so a truncated file would kill the process.
"""

from __future__ import annotations

import io
import json
import math
import re
import struct
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from gptmap import limits
from gptmap.formats.diagnosis import check_not_placeholder, damaged
from gptmap.formats.source_file import SourceFile, read_at
from gptmap.formats.stored import ArraySpec, Container, FileArray, LazyArray

if TYPE_CHECKING:
    from typing_extensions import TypeGuard

DTYPE_NAMES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}
DTYPE_CODE = re.compile(r"BOOL|(?:BF|[CFIU])(?P<bits>4|6|8|16|32|64)(?:_E[A-Z0-9]+)?")
HEADER_LENGTH = struct.Struct("<Q")
MOST_AXES = 32


def read_safetensors(source: SourceFile) -> dict[str, LazyArray]:
    """Read a file's header, and return its tensors as lazy arrays."""
    with source.open() as file:
        check_not_placeholder(source.path)
        text = _header_text(file, source.path)
    data = HEADER_LENGTH.size + len(text)
    try:
        entries = _entries(text)
        _check_spans([_span(name, entry) for name, entry in entries.items()], source.size - data)
    except (ValueError, RecursionError) as error:
        raise damaged(source.path, error) from error
    return {
        name: FileArray(spec_of(name, entry["shape"], entry["dtype"]), source, data + entry["data_offsets"][0])
        for name, entry in entries.items()
    }


def read_metadata(source: SourceFile) -> object:
    """Return the `__metadata__` of a file that `read_safetensors` has accepted."""
    with source.open() as file:
        return json.loads(_header_text(file, source.path).decode()).get("__metadata__")


def read_header(read: Callable[[int, int], bytes], name: str) -> list[ArraySpec]:
    """List the tensors in the header of a remote safetensors file. `read` takes an offset and a length."""
    length = int.from_bytes(read(0, HEADER_LENGTH.size), "little")
    if not 0 < length <= limits.HEADER_BYTES:
        raise damaged(Path(name), "it does not start with a safetensors header")
    text = read(HEADER_LENGTH.size, length)
    try:
        entries = _entries(text)
        for key, entry in entries.items():
            _span(key, entry)
    except (ValueError, RecursionError) as error:
        raise damaged(Path(name), error) from error
    return [spec_of(key, entry["shape"], entry["dtype"]) for key, entry in entries.items()]


def _entries(text: bytes) -> dict[str, Any]:
    entries = json.loads(text.decode())
    if not isinstance(entries, dict):
        raise ValueError("its header is no JSON object")
    entries.pop("__metadata__", None)
    return entries


def _header_text(file: io.RawIOBase, path: Path) -> bytes:
    start = file.read(HEADER_LENGTH.size + 1)
    length = int.from_bytes(start[: HEADER_LENGTH.size], "little")
    if start[HEADER_LENGTH.size :] != b"{" or not length:
        raise damaged(path, "it does not start with a safetensors header")
    limits.enforce(f"The header size of {path} in bytes", length, limits.HEADER_BYTES)
    text = bytearray(length)
    if not read_at(file, HEADER_LENGTH.size, memoryview(text)):
        raise damaged(path, "it ends within its header")
    # Counted in the text, since parsing a header of that many takes seconds.
    limits.enforce(f"The number of tensors in {path}", text.count(b'"data_offsets"'), limits.VARIABLES)
    return bytes(text)


def _span(name: str, entry: object) -> tuple[int, int]:
    """Return the offsets at which a tensor's bytes start and end, after checking them against its shape and dtype."""
    fields = entry if isinstance(entry, dict) else {}
    shape = fields.get("shape")
    span = fields.get("data_offsets")
    code = DTYPE_CODE.fullmatch(str(fields.get("dtype")))
    if not (code and _are_sizes(shape) and _are_sizes(span) and len(span) == 2):
        raise ValueError(f"the entry of {name} is malformed")
    bits = int(code["bits"] or 8)
    if math.prod(shape) * bits != (span[1] - span[0]) * 8:
        raise ValueError(f"the size of {name} does not fit its shape and dtype")
    return span[0], span[1]


def _are_sizes(numbers: object) -> TypeGuard[list[int]]:
    if not isinstance(numbers, list) or len(numbers) > MOST_AXES:
        return False
    return all(type(number) is int and 0 <= number < 2**63 for number in numbers)


def _check_spans(spans: Sequence[tuple[int, int]], data_bytes: int) -> None:
    covered = 0
    for start, end in sorted(spans):
        if start != covered:
            raise ValueError("its tensors overlap or leave a gap")
        covered = end
    if covered != data_bytes:
        raise ValueError(f"its header describes {covered:,} bytes of data, and it has {data_bytes:,}")


def spec_of(name: str, shape: Sequence[int], dtype_code: str) -> ArraySpec:
    return ArraySpec(name, tuple(shape), DTYPE_NAMES.get(dtype_code, dtype_code))


class SafetensorsContainer(Container):
    """A safetensors output file."""

    def __init__(self, name: str, arrays: Sequence[ArraySpec]) -> None:
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}  # transformers 4.25 insists on it
        for spec, start in zip(arrays, Container(name, arrays).offsets.values()):
            span = [start, start + spec.nbytes]
            entries[spec.name] = {"dtype": DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": span}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = HEADER_LENGTH.pack(len(text)) + text
        super().__init__(name, arrays, len(self._header))

    def seal(self, path: Path, checksums: Mapping[str, int]) -> Path:
        return self.frame(path, self._header)
