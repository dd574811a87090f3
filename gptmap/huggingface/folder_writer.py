"""Listing the weights files and building the config.json of an exported Hugging Face folder."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Mapping, Sequence, get_args

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.execution.steps import FolderPlan
from gptmap.formats.documents import json_bytes, read_json
from gptmap.formats.safetensors import SafetensorsContainer
from gptmap.formats.stored import ArraySpec, Container
from gptmap.formats.tokenizer_files import GENERATION
from gptmap.formats.tokenizer_json import special_ids
from gptmap.formats.torch_writer import TorchContainer
from gptmap.huggingface.assembly import head_equals_embedding, may_stay_tied, tensor_steps
from gptmap.huggingface.configs import CONFIG
from gptmap.huggingface.tokenizer import warn_of_tokenizer_code
from gptmap.huggingface.weight_files import INDEX
from gptmap.kinds import ExportDtype, FileFormat, check_choice
from gptmap.model.unsharded import Model

STEMS = {"safetensors": "model", "bin": "pytorch_model"}
SHARD_BYTES = 5 * 10**8  # small, since the kernel lets one thread at a time into a file


def check_folder_options(dtype: str | None, file_format: str) -> None:
    check_choice("dtype", dtype, get_args(ExportDtype))
    check_choice("format", file_format, get_args(FileFormat))


def plan_folder(model: Model, dtype: str, file_format: str, tokenizer_files: Mapping[str, bytes | Path]) -> FolderPlan:
    """List the files and tensors of a folder that `from_pretrained` loads, in this dtype and file format."""
    warn_of_tokenizer_code(model.tokenizer_files)
    steps = tensor_steps(model, model.weights, dtype)
    fields = {**model.config.to_json(model.layout), "dtype": dtype, "torch_dtype": dtype}
    fields.update(_mended_token_ids(fields, model))
    if may_stay_tied(model):
        is_tied = fields["tie_word_embeddings"] = head_equals_embedding(model)
        if is_tied:
            del steps[model.config.model_type.conventions.head]
    config = json_bytes(fields)
    limits.enforce(f"The size in bytes of the export's {CONFIG}", len(config), limits.HEADER_BYTES)

    containers = _weight_files([step.targets[0] for step in steps.values()], file_format)
    documents = {**tokenizer_files, **_mended_generation_settings(model), CONFIG: config}
    if len(containers) > 1:
        documents[f"{STEMS[file_format]}.{file_format}{INDEX}"] = _index(containers)
    description = f"{model.hf_class}, {dtype}"
    return FolderPlan(description, list(steps.values()), containers, documents, model.origin, model.checks)


def _mended_generation_settings(model: Model) -> dict[str, bytes]:
    """Return a corrected generation_config.json if its token ids are outside the vocabulary, and otherwise nothing."""
    settings: Mapping[str, object] = {}
    if GENERATION in model.tokenizer_files:
        with suppress(GptmapError):
            settings = read_json(model.tokenizer_files[GENERATION])
    mended = _mended_token_ids(settings, model)
    return {GENERATION: json_bytes({**settings, **mended})} if mended else {}


def _mended_token_ids(fields: Mapping[str, object], model: Model) -> dict[str, object]:
    """Find the config's special-token ids that are outside the vocabulary, and return a replacement for each.

    The replacement is the tokenizer's id for that token, or None.
    """
    config = model.config

    def is_inside(token: object) -> bool:
        return not isinstance(token, int) or 0 <= token < config.vocab_size

    def replacement(key: str) -> int | None:
        tokenizers_own = special_ids(model.tokenizer_files).get(key)
        return tokenizers_own if is_inside(tokenizers_own) else None

    mended: dict[str, object] = {}
    for key, value in fields.items():
        ids = value if isinstance(value, list) else [value]
        if key.endswith("_token_id") and not all(map(is_inside, ids)):
            mended[key] = list(filter(is_inside, ids)) or replacement(key)
    return mended


def _weight_files(arrays: Sequence[ArraySpec], file_format: str) -> list[Container]:
    shards = _shards(arrays)
    containers = []
    for number, shard in enumerate(shards, start=1):
        numbering = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        containers.append(_container(f"{STEMS[file_format]}{numbering}.{file_format}", shard))
    return containers


def _index(containers: Sequence[Container]) -> bytes:
    files = {spec.name: container.name for container in containers for spec in container.arrays}
    total_size = sum(spec.nbytes for container in containers for spec in container.arrays)
    return json_bytes({"metadata": {"total_size": total_size}, "weight_map": files})


def _container(name: str, arrays: Sequence[ArraySpec]) -> Container:
    if name.endswith(".bin"):
        return TorchContainer(name, {spec.name: spec for spec in arrays})
    return SafetensorsContainer(name, arrays)


def _shards(arrays: Sequence[ArraySpec]) -> list[list[ArraySpec]]:
    shards: list[list[ArraySpec]] = [[]]
    size = 0
    for spec in arrays:
        if size and size + spec.nbytes > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(spec)
        size += spec.nbytes
    return shards
