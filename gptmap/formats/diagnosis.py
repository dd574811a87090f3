"""What a file that cannot be read really is."""

from __future__ import annotations

from pathlib import Path

from gptmap.errors import GptmapError


def check_not_placeholder(path: Path) -> None:
    """Refuse the things that a failed download leaves under a file's name."""
    with open(path, "rb") as file:
        start = file.read(64).lstrip().lower()
    if not path.stat().st_size:
        raise GptmapError(f"{path} is empty. Download or copy it again.")
    if start.startswith(b"version https://git-lfs"):
        raise GptmapError(f"{path} is a git-LFS pointer, not the file itself. Run `git lfs pull`.")
    if start.startswith((b"<!doctype", b"<html", b"<?xml")):
        raise GptmapError(f"{path} is an HTML page, probably a failed download's error. Download it again.")


def damaged(path: Path, reason: object) -> GptmapError:
    brief = str(reason).partition("\n")[0][:160].rstrip(".") or type(reason).__name__
    return GptmapError(f"{path} is truncated or corrupt ({brief}).\nDownload or copy it again.")
