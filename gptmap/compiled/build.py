"""Compiling the optional C library. pip does this, and so does `python -m gptmap.compiled.build`.

The wheel's build runs this file by its path, so it imports only the standard library.
"""

from __future__ import annotations

import os
import zlib
from pathlib import Path
from typing import Sequence

FOLDER = Path(__file__).parent
SOURCES = ("kernel.c", "kernel_avx2.h")
FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=off", "-shared", "-fPIC")


def library_name() -> str:
    """Return the compiled library's file name. It has a checksum of the source, so a stale build is never loaded."""
    source = b"".join((FOLDER / name).read_bytes() for name in SOURCES)
    return f"kernel-{zlib.crc32(source):08x}.so"


def compile_kernel(folder: Path = FOLDER, flags: Sequence[str] = ()) -> Path | None:
    """Compile the kernel into this folder with $CC or cc. Return its path, or None if it cannot be built."""
    import shlex
    import subprocess
    import tempfile

    compiler = shlex.split(os.environ.get("CC") or "cc")
    library = folder / library_name()
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            fresh = Path(scratch, library.name)
            subprocess.run([*compiler, *FLAGS, *flags, str(FOLDER / SOURCES[0]), "-o", str(fresh)], check=True)
            return fresh.replace(library)  # a process that has the old one loaded keeps it
    except (OSError, subprocess.CalledProcessError):
        return None


if __name__ == "__main__" and not compile_kernel():
    raise SystemExit("The kernel could not be built. It needs gcc or clang, as cc or in $CC.")
