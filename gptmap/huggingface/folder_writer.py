"""The files of a Hugging Face model, as a plan."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Sequence

from gptmap import limits
from gptmap.formats.container import Container
from gptmap.formats.documents import json_bytes
from gptmap.formats.safetensors import SafetensorsContainer
from gptmap.formats.stored import ArraySpec
from gptmap.formats.torch_writer import TorchContainer
from gptmap.huggingface.configs import CONFIG
from gptmap.huggingface.disassembling import head_equals_embedding, may_stay_tied, tensor_steps
from gptmap.huggingface.tokenizer import special_ids
from gptmap.huggingface.weight_files import INDEX
from gptmap.model.logical import Model
from gptmap.running.steps import FolderPlan

STEMS = {"safetensors": "model", "bin": "pytorch_model"}
SHARD_BYTES = 5 * 10**8  # small, since the kernel lets one thread at a time into a file


def plan_folder(model: Model, dtype: str, file_format: str, companions: Mapping[str, bytes | Path]) -> FolderPlan:
    by_name = tensor_steps(model, model.weights, dtype)
    fields = {**model.config.to_json(model.layout), **_mended_token_ids(model), "dtype": dtype, "torch_dtype": dtype}
    if may_stay_tied(model):
        fields["tie_word_embeddings"] = head_equals_embedding(model)
        if fields["tie_word_embeddings"]:
            del by_name[model.config.architecture.conventions.head]
    steps, stem = list(by_name.values()), STEMS[file_format]
    shards = _shards([step.targets[0] for step in steps])
    numbers = [f"-{n + 1:05}-of-{len(shards):05}" for n in range(len(shards))] if len(shards) > 1 else [""]
    containers = [_container(f"{stem}{number}.{file_format}", shard) for number, shard in zip(numbers, shards)]

    config = json_bytes(fields)
    limits.enforce(f"The size in bytes of the export's {CONFIG}", len(config), limits.HEADER_BYTES)
    documents = {**companions, CONFIG: config}
    if len(shards) > 1:
        files = {spec.name: container.name for container in containers for spec in container.arrays}
        index = {"metadata": {"total_size": sum(step.nbytes for step in steps)}, "weight_map": files}
        documents[f"{stem}.{file_format}{INDEX}"] = json_bytes(index)
    return FolderPlan(steps, containers, documents)


def _mended_token_ids(model: Model) -> dict[str, object]:
    """An id outside the vocabulary, as a family's default is in a small model, becomes the tokenizer's or the last."""
    config, last = model.config, model.config.vocab_without_new_tokens - 1

    def is_inside(token: object) -> bool:
        return not isinstance(token, int) or 0 <= token < config.vocab_size

    mended: dict[str, object] = {}
    for key, value in config.other.items():
        ids = value if isinstance(value, list) else [value]
        if key.endswith("_token_id") and not all(map(is_inside, ids)):
            known = special_ids(model.companions).get(key, -1)
            fallback = None if key == "pad_token_id" else last  # padding with a real token would hide that token
            mended[key] = list(filter(is_inside, ids)) or (known if is_inside(known) else fallback)
    return mended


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
