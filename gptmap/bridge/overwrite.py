"""Deciding whether `overwrite` may replace a folder. The folder must hold one checkpoint and nothing else."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Callable, Collection, Iterator

from gptmap.errors import GptmapError
from gptmap.execution.output import Output
from gptmap.formats.tokenizer_files import TEMPLATES, is_tokenizer_file
from gptmap.huggingface.configs import CONFIG
from gptmap.huggingface.optimizer_reader import OPTIMIZER_FILES, TRAINER_STATE
from gptmap.huggingface.run_folder import ARGUMENTS, COPIED_FILE, SCHEDULER_FILES
from gptmap.huggingface.weight_files import INDEX, NUMBERED, STANDARD_FILES
from gptmap.ipu.checkpoint import DATALOADER, MODEL, SESSION_INFO, family_of_files, mapped_variables
from gptmap.ipu.manifest import MANIFEST
from gptmap.ipu.recognition import as_in_first_layer, first_layer_names, recognise_layout
from gptmap.kinds import Arguments, options_of
from gptmap.layer_names import in_first_layer

POPXL_FILES = (MANIFEST, SESSION_INFO, DATALOADER)
HF_FILES = (CONFIG, TRAINER_STATE, *OPTIMIZER_FILES, *SCHEDULER_FILES, ARGUMENTS)
VARIABLE_FILE = re.compile(r"(?:optim\.(?P<state>.+)\.(?:first_order|second_order|step)|(?:fwd\.)?(?P<weight>.+))\.npz")


def output_of(arguments: Arguments) -> Output:
    """Collect the options that say how to write a folder, such as `overwrite`, from a public function's arguments.

    All other arguments are recorded too, so that `resume` continues only an identical call.
    """
    own = {field.name for field in dataclasses.fields(Output)}
    request = {name: value for name, value in arguments.items() if name not in own}
    return options_of(Output, arguments, request=request, why_no_checkpoint=why_no_checkpoint)


def why_no_checkpoint(folder: Path) -> str:
    """Check that a folder holds exactly one checkpoint or Hugging Face model. Return what is wrong, or ""."""
    names = [name for name in _file_names(folder) if not name.endswith(".DS_Store")]
    arrays = [name for name in names if name.endswith((".npz", ".npy"))]
    variables = _variables(arrays)
    weights = _hf_weights(names)
    own = variables or weights
    usual = (() if variables else HF_FILES) + (() if weights and not variables else POPXL_FILES)
    for name in names:
        is_of_the_run = not variables and COPIED_FILE.fullmatch(name)
        if not (name in own or name in usual or is_tokenizer_file(name) or is_of_the_run):
            return f"holds {name}, which is no part of its checkpoint"
    return "holds no weights" if names and not own else ""


def _file_names(folder: Path) -> Iterator[str]:
    """List a folder's files, including those in model/. Any other subfolder is listed with a trailing slash."""
    for entry in sorted(folder.iterdir()):
        is_own_folder = entry.name in (MODEL, TEMPLATES) and entry.is_dir() and not entry.is_symlink()
        for path in sorted(entry.iterdir()) if is_own_folder else [entry]:
            yield path.relative_to(folder).as_posix() + ("/" if path.is_dir() else "")


def _variables(arrays: Collection[str]) -> set[str]:
    """Return the files in a list that look like the variables of a PopXL checkpoint."""
    inner = [name for name in arrays if name.startswith(f"{MODEL}/")]
    files = {name.rpartition("/")[2]: name for name in inner or arrays if inner or "/" not in name}
    is_saved = _saved_variable_test(files)
    is_mapped = mapped_variables(family_of_files(files), 1)
    return {name for file, name in files.items() if is_saved(file) or in_first_layer(file) in is_mapped}


def _saved_variable_test(files: Collection[str]) -> Callable[[str], bool]:
    matches = filter(None, map(VARIABLE_FILE.fullmatch, files))
    variable_of = {match[0]: match["state"] or match["weight"] for match in matches}
    try:
        known = first_layer_names(*recognise_layout(variable_of.values(), "The folder"))
    except GptmapError:
        known = frozenset()
    return lambda file: file in variable_of and as_in_first_layer(variable_of[file]) in known


def _hf_weights(names: Collection[str]) -> set[str]:
    """Return the names of a Hugging Face model's weights files: one file, or one set of shards with its index."""
    for whole in (name for name in STANDARD_FILES if not name.endswith(INDEX)):
        shards = [match for match in map(NUMBERED.fullmatch, names) if match and match[1] + match[4] == whole]
        if whole in names:
            return {whole}
        if shards:
            return {whole + INDEX, *(match[0] for match in shards if match[3] == shards[0][3])}
    return set()
