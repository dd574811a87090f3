"""Which folders an output may replace."""

from __future__ import annotations

import re
from pathlib import Path

from gptmap.huggingface.tokenizer import TOKENIZER_FILES
from gptmap.ipu.checkpoint import DATALOADER, MODEL, SESSION_INFO
from gptmap.ipu.manifest import MANIFEST

WEIGHTS_FILE = re.compile(
    r"(model|pytorch_model)(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)"
    r"|(model/)?[^/]*\b(decoder|embeddings|head|lm_head|ln_f)\.[^/]*\.np[yz]"
)
OTHER_FILES = {
    *(MANIFEST, SESSION_INFO, DATALOADER, *TOKENIZER_FILES, "config.json", "generation_config.json", "optimizer.pt"),
    *("model.safetensors.index.json", "pytorch_model.bin.index.json", ".DS_Store"),
}


def why_no_checkpoint(folder: Path) -> str:
    entries = list(folder.iterdir())
    if (folder / MODEL).is_dir():
        entries = [entry for entry in entries if entry.name != MODEL] + list((folder / MODEL).iterdir())
    names = {entry.relative_to(folder).as_posix(): entry for entry in sorted(entries)}
    for name, entry in names.items():
        if entry.is_dir() or not (name in OTHER_FILES or WEIGHTS_FILE.fullmatch(name)):
            return f"holds {name}, which is no part of a checkpoint"
    return "holds no weights" if names and not any(map(WEIGHTS_FILE.fullmatch, names)) else ""
