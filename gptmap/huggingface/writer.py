"""From the logical model to Hugging Face's tensors and files."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Sequence

from gptmap.engine.classifier import fold_score_bias
from gptmap.formats.container import Container
from gptmap.formats.documents import json_bytes
from gptmap.formats.safetensors import SafetensorsContainer
from gptmap.formats.stored import ArraySpec
from gptmap.formats.torch_writer import TorchContainer
from gptmap.huggingface.files import INDEX
from gptmap.huggingface.names import saved_name
from gptmap.huggingface.table import disassemble, hf_shapes
from gptmap.huggingface.tokenizer import with_new_tokens
from gptmap.model.logical import Model
from gptmap.model.table import Task
from gptmap.running.steps import FolderPlan, Step
from gptmap.tensors.matrix import Matrix

FORMATS = {"safetensors": "model", "bin": "pytorch_model"}
# Small, since a torch shard is mapped whole while it is saved, and the kernel lets one thread at a time into a file.
SHARD_BYTES = 5 * 10**8


def without_score_bias(model: Model, dtype: str) -> Model:
    return fold_score_bias(model, dtype) if model.layout.task is Task.CLASSIFICATION else model


def tensor_steps(model: Model, matrices: Mapping[str, Matrix], dtype: str, suffix: str = "") -> list[Step]:
    """A step for each of transformers' parameters, in their order."""
    shapes, steps = hf_shapes(model.config, model.layout), {}
    for weight in model.table:
        for name, matrix in disassemble(weight, matrices[weight.key]).items():
            target = ArraySpec(saved_name(name, model.layout.task is not Task.BARE) + suffix, shapes[name], dtype)
            steps[name] = Step.plain(model.names.get(weight.key, weight.key), matrix, target, "joined")
    return [steps[name] for name in shapes]


def plan_folder(model: Model, dtype: str, file_format: str) -> FolderPlan:
    steps = tensor_steps(model, model.weights, dtype)
    shards, stem = _shards([step.targets[0] for step in steps]), FORMATS[file_format]
    numbers = [f"-{n + 1:05}-of-{len(shards):05}" for n in range(len(shards))] if len(shards) > 1 else [""]
    containers = [_container(f"{stem}{number}.{file_format}", shard) for number, shard in zip(numbers, shards)]

    config = model.config
    documents: dict[str, bytes | Path] = dict(model.tokenizer)
    if config.has_new_tokens:
        documents = with_new_tokens(model.tokenizer, config.fields["pad_token_id"])
    documents["config.json"] = json_bytes({**config.to_json(model.layout), "dtype": dtype, "torch_dtype": dtype})
    if len(shards) > 1:
        files = {spec.name: container.name for container in containers for spec in container.arrays}
        index = {"metadata": {"total_size": sum(step.nbytes for step in steps)}, "weight_map": files}
        documents[f"{stem}.{file_format}{INDEX}"] = json_bytes(index)
    return FolderPlan(steps, containers, documents)


def _container(name: str, arrays: Sequence[ArraySpec]) -> Container:
    by_name = {spec.name: spec for spec in arrays}
    return TorchContainer(name, by_name) if name.endswith(".bin") else SafetensorsContainer(name, arrays)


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
