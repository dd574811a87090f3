"""Writing to standard streams that may be closed, full, or unable to encode the text."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TextIO


def write_line(stream: TextIO, text: str) -> OSError | None:
    """Return the failure, if there is one. A stream that has failed takes everything from then on."""
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
    except OSError as error:
        discard(stream)
        return error
    return None


def discard(stream: TextIO) -> None:
    """Python flushes the stream again as it exits, and a failure there would change the exit status."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
