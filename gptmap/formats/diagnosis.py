"""Recognising what a file or a folder is, so that one which gptmap cannot read is refused with the right reason."""

from __future__ import annotations

import fnmatch
import pickle
import re
import struct
from pathlib import Path
from typing import Collection, Literal

from gptmap.errors import GptmapError
from gptmap.formats.source_file import SourceFile

ZIP_START = b"PK\3\4"
OLD_TORCH_STARTS = tuple(pickle.dumps(0x1950A86A20F9469CFC6C, protocol) for protocol in range(1, 6))
SAFETENSORS_START = re.compile(rb'.{4}\0{4}\{|.{8}\{"', re.DOTALL)  # a header's length, and its opening brace
FIRST_MEMBER = struct.Struct("<26xH2x")  # a zip's first header, with the length of the name that follows it
START_BYTES = 1024
FOREIGN_STARTS = {
    rb"GGUF": "a GGUF file, the format of ggml",
    rb"lmgg|fmgg|tjgg|algg": "a ggml file",
    re.escape(struct.pack("<i", 20240326)): "an llm.c checkpoint",
    rb"\x89HDF\r\n": "an HDF5 file, as TensorFlow and Keras write",
    rb".{4}TFL3": "a TensorFlow Lite model",
    rb"\x93NUMPY": "a numpy .npy array",
    rb"([\x81-\x8f]|\xde..)[\xa1-\xbf]\w": "a msgpack file, as Flax writes",
    rb"\x08[\x01-\x1f][\x12\x3a]": "an ONNX model",
}
TENSORFLOW_FILES = ("*.ckpt*.index", "*.data-?????-of-?????", "saved_model.pb", "tf_model*.h5")
USE_TRANSFORMERS = "Use the model's Hugging Face version, in safetensors or torch files."

CONVERT_MEGATRON = (
    "Convert it to Hugging Face's format first. transformers 4 has the script for that, "
    "in its folder models/megatron_*: convert_megatron_*_checkpoint.py."
)


def weights_format(file: SourceFile) -> Literal["safetensors", "torch"]:
    """Tell from its first bytes whether a file is in safetensors' format or torch's, and refuse any other file."""
    path = file.path
    check_not_placeholder(path)
    with file.open() as stream:
        start = stream.read(START_BYTES)
    if start.startswith(ZIP_START) and _first_member(start).endswith(b".npy"):
        raise GptmapError(f"{path} is a numpy .npz archive, not a torch or safetensors file.\n{USE_TRANSFORMERS}")
    torch_starts = (ZIP_START, *OLD_TORCH_STARTS)
    if start.startswith(torch_starts):
        return "torch"
    if SAFETENSORS_START.match(start):
        return "safetensors"
    kind = _foreign_kind(path, start)
    if kind:
        raise GptmapError(f"{path} is {kind}, not a torch or safetensors file.\n{USE_TRANSFORMERS}")
    if len(start) <= 8 or any(known.startswith(start) for known in torch_starts):
        raise damaged(path, "it is too short, and so neither a torch nor a safetensors file")
    raise GptmapError(f"{path} is neither a torch nor a safetensors file.\nName one of those, or the model's folder.")


def _first_member(start: bytes) -> bytes:
    if len(start) < FIRST_MEMBER.size:
        return b""
    (length,) = FIRST_MEMBER.unpack_from(start)
    return start[FIRST_MEMBER.size :][:length]


def _foreign_kind(path: Path, start: bytes) -> str:
    if any(path.match(pattern) for pattern in TENSORFLOW_FILES):  # these start with nothing in particular
        return "part of a TensorFlow model"
    return next((kind for pattern, kind in FOREIGN_STARTS.items() if re.match(pattern, start, re.DOTALL)), "")


def foreign_folder(folder: Path | str, names: Collection[str] = ()) -> str:
    """Return the error message for a folder in another program's format, or "" for any other folder.

    For a folder on the Hub, `names` must list its files.
    """

    def holds(*patterns: str) -> bool:
        return any(any(Path(folder).glob(pattern)) or fnmatch.filter(names, pattern) for pattern in patterns)

    if holds("*.distcp", "*/*.distcp", "*zero_pp_rank_*_optim_states.pt") and not Path(folder).is_dir():
        return f"{folder} is a sharded checkpoint, which gptmap reads only from a local folder. Download it first."
    if holds("global_step*/*_states.pt", "*zero_pp_rank_*_states.pt") or (holds("latest") and holds("global_step*")):
        return (
            f"{folder} is a DeepSpeed checkpoint without the optim_states.pt files that hold its float32 weights.\n"
            "Copy those too. Below stage 3, you can name mp_rank_00_model_states.pt to get the rounded weights."
        )
    if holds("params.json") and holds("consolidated.*.pth"):
        return f"{folder} is in Meta's own format (params.json and consolidated.*.pth).\n{USE_TRANSFORMERS}"
    if holds("params.json") and holds("consolidated*.safetensors"):
        return f"{folder} is in Mistral's own format (params.json and consolidated.safetensors).\n{USE_TRANSFORMERS}"
    if holds("latest_checkpointed_iteration.txt", "mp_rank_*/*.pt", "iter_*/mp_rank_*", "release/mp_rank_*"):
        return f"{folder} is a Megatron checkpoint.\n{CONVERT_MEGATRON}"
    if holds(*TENSORFLOW_FILES):
        return f"{folder} holds a TensorFlow checkpoint.\n{USE_TRANSFORMERS}"
    if holds("flax_model*.msgpack"):
        return f"{folder} holds a Flax model.\n{USE_TRANSFORMERS}"
    if holds("*.gguf"):
        return f"{folder} holds a GGUF model, the format of ggml.\n{USE_TRANSFORMERS}"
    if holds("*.onnx"):
        return f"{folder} holds an ONNX model.\n{USE_TRANSFORMERS}"
    return ""


def check_not_placeholder(path: Path) -> None:
    """Refuse a file that a failed download has left: an empty one, a git-LFS pointer or an HTML page."""
    with open(path, "rb") as file:
        start = file.read(64).lstrip().lower()
    if not path.stat().st_size:
        raise GptmapError(f"{path} is empty. Download or copy it again.")
    if start.startswith(b"version https://git-lfs"):
        raise GptmapError(f"{path} is a git-LFS pointer, not the file itself. Run `git lfs pull`.")
    if start.startswith((b"<!doctype", b"<html", b"<?xml")):
        raise GptmapError(f"{path} is an HTML page, probably a failed download's error. Download it again.")


def damaged(path: Path, reason: object) -> GptmapError:
    """Return the error for a file that is truncated or corrupt."""
    brief = str(reason).partition("\n")[0][:160].rstrip(".") or type(reason).__name__
    return GptmapError(f"{path} is truncated or corrupt ({brief}).\nDownload or copy it again.")
