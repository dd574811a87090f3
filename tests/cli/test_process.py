"""Standard error gets only gptmap's own messages, and a terminal is left clean."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

from support import GPTMAP

# A command during which other libraries speak up.
NOISY = """
import logging, warnings
from gptmap.cli import app, main, process
from gptmap.errors import warn

@app.command()
def noisy():
    with process.messages():
        from huggingface_hub.utils import logging as hub_logging, tqdm

        hub_logging.get_logger("huggingface_hub.file_download").warning("a log line of the Hub's")
        logging.getLogger("other").error("another log line")
        warnings.warn("a foreign warning")
        list(tqdm(range(3), desc="a download"))
        warn("our own")

main()
"""
ENVIRONMENT = {name: value for name, value in os.environ.items() if not re.search("TQDM|PROGRESS_BARS", name)}
ESCAPE = re.compile(r"(\x1b\[[0-9;?]*[A-Za-z]|\r|\n)")


def on_a_terminal(command):
    """All that was sent to standard error."""
    screen, device = pty.openpty()
    environment = {**ENVIRONMENT, "TERM": "xterm", "COLUMNS": "100", "TQDM_NCOLS": "100", "TQDM_NROWS": "24"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=device, env=environment) as process:
        os.close(device)
        sent = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(screen, 4096):
                sent += chunk
    os.close(screen)
    assert process.returncode == 0, sent
    return sent.decode()


def visible_lines(sent):
    lines = {}
    row = 0
    column = 0
    for piece in ESCAPE.split(sent):
        line = lines.get(row, "")
        if piece == "\r":
            column = 0
        elif piece == "\n":
            row += 1
        elif piece in ("\x1b[A", "\x1b[1A"):
            row -= 1
        elif piece == "\x1b[2K":
            lines[row] = ""
        elif not piece.startswith("\x1b"):
            lines[row] = line[:column].ljust(column) + piece + line[column + len(piece) :]
            column += len(piece)
    return [line.strip() for _, line in sorted(lines.items()) if line.strip()]


def test_a_log_file_gets_only_our_messages():
    run = subprocess.run([sys.executable, "-c", NOISY, "noisy"], capture_output=True, text=True, env=ENVIRONMENT)
    assert run.returncode == 0
    assert run.stderr == "warning: our own\n"


def test_other_libraries_bars_vanish_from_a_terminal():
    sent = on_a_terminal([sys.executable, "-c", NOISY, "noisy"])
    assert "a download" in sent
    assert "a download" not in "".join(visible_lines(sent))
    assert visible_lines(sent)[-1] == "warning: our own"


def test_our_bar_vanishes_from_a_terminal(gpt2):
    sent = on_a_terminal([*GPTMAP, "to-ipu", str(gpt2), "out", "--tp", "2"])
    assert "kB" in sent
    assert visible_lines(sent) == []
