"""Loading the compiled C library that speeds up casts and transposes.

`kernel` is None if it was not built, or if GPTMAP_NO_KERNEL is set and not empty.
"""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from gptmap.compiled.build import FOLDER, library_name

SWITCH = "GPTMAP_NO_KERNEL"


def load(path: Path) -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(str(path))
    except OSError:  # not built, or built for another system
        return None
    pointer = ctypes.c_void_p
    size = ctypes.c_int64
    small = ctypes.c_int
    library.convert.argtypes = [pointer, size, small, pointer, size, small, size, size, small]
    library.add_rows.argtypes = [pointer, size, size, pointer]
    library.encode.argtypes = [pointer, size, size, pointer, pointer, pointer]
    library.multiply.argtypes = [pointer, size, size, size, size, pointer, pointer]
    library.gather.argtypes = [small, size, size, pointer, size, size]
    library.gather.restype = size
    return library


kernel = None if os.environ.get(SWITCH) else load(FOLDER / library_name())
