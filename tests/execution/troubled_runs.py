"""The command in a process of its own, with some trouble arranged first."""

import platform
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

PARTIAL = Path(".out.gptmap-partial")

START = """
import contextlib, errno, os, signal, sys, time
from gptmap.cli import main, process

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
"""

PAUSED_HALFWAY = """
def pause(done, total):
    if done > total / 2:
        print("paused", flush=True)
        sys.stdin.readline()

process._progress_bar = lambda wanted, **_: contextlib.nullcontext(pause)
"""

SYSTEM_CALLS = {
    "x86_64": {"flock": 73, "fsync": 74, "statfs": 137, "renameat2": 316},
    "aarch64": {"flock": 32, "fsync": 82, "statfs": 43, "renameat2": 276},
}

# A seccomp filter: load the call's number, and if it is the one, return the error in the kernel's stead.
REFUSE = """
import ctypes, struct

LOAD, JUMP_IF_EQUAL, RETURN, ERROR, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2
rules = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, {number}), (RETURN, 0, 0, ERROR | {code}), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
program = struct.pack("HP", len(rules), ctypes.addressof(code))
prctl, long = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(NO_NEW_PRIVILEGES, long(1), long(0), long(0), long(0)) == 0
assert prctl(SET_SECCOMP, long(FILTER), program) == 0
"""


def failing(call, code):
    """Trouble: the kernel answers this system call with this error."""
    if sys.platform != "linux" or platform.machine() not in SYSTEM_CALLS:
        pytest.skip("needs Linux's seccomp")
    return REFUSE.format(number=SYSTEM_CALLS[platform.machine()][call], code=code)


def command(trouble, *arguments):
    return [sys.executable, "-c", f"{START}\n{trouble}\nmain()", *map(str, arguments)]


def troubled_run(trouble, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(command(trouble, *arguments), text=True, timeout=60, **options)


@contextmanager
def paused_run(*arguments, trouble=""):
    """Paused once half of its bytes are written, until its standard input is closed."""
    paused = command(trouble + PAUSED_HALFWAY, *arguments, "--jobs", 1)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(paused, text=True, **pipes) as process:
        assert process.stdout.readline() == "paused\n", process.stderr.read()
        yield process


def killed_run(*arguments, trouble=""):
    with paused_run(*arguments, trouble=trouble) as process:
        process.kill()


def listing():
    return sorted(path.name for path in Path().iterdir())
