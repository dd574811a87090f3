"""safetensors files. The library validates them; data moves in bands, which it cannot do."""

from __future__ import annotations

import json
import struct
from pathlib import Path
from typing import Mapping, Sequence

from gptmap import limits
from gptmap.formats.container import Container
from gptmap.formats.diagnosis import check_not_placeholder, damaged
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, FileArray, Stored

DTYPE_NAMES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}
HEADER_LENGTH = struct.Struct("<Q")


def read_safetensors(source: SourceFile) -> dict[str, Stored]:
    from safetensors import SafetensorError, safe_open

    path = source.path
    check_not_placeholder(path)
    with open(path, "rb") as file:
        start = file.read(HEADER_LENGTH.size + 1)
        if not start.endswith(b"{"):
            raise damaged(path, "it does not start with a safetensors header")
        length = int.from_bytes(start[:-1], "little")
        limits.enforce(f"The header size of {path} in bytes", length, limits.HEADER_BYTES)
        text = b"{" + file.read(length - 1)
    # Counted in the text, since parsing a header of that many takes seconds.
    limits.enforce(f"The number of tensors in {path}", text.count(b'"data_offsets"'), limits.VARIABLES)
    try:
        with safe_open(path, framework="numpy"):
            header = json.loads(text)
    except SafetensorError as error:
        raise damaged(path, error) from error
    header.pop("__metadata__", None)
    data = HEADER_LENGTH.size + length
    return {
        name: FileArray(spec_of(name, entry["shape"], entry["dtype"]), source, data + entry["data_offsets"][0])
        for name, entry in header.items()
    }


def spec_of(name: str, shape: Sequence[int], dtype_code: str) -> ArraySpec:
    return ArraySpec(name, tuple(shape), DTYPE_NAMES.get(dtype_code, dtype_code))


class SafetensorsContainer(Container):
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
