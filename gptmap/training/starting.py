"""The model and the tokenizer that a fine-tune starts from. Both come through the converter's own readers."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from transformers import GPT2TokenizerFast

from gptmap.api.sources import PopxlSource, is_popxl
from gptmap.engine.retarget import retarget
from gptmap.errors import GptmapError
from gptmap.huggingface import live
from gptmap.huggingface.hub import Repository, local_path
from gptmap.huggingface.reader import read_model
from gptmap.huggingface.source import open_source
from gptmap.huggingface.tokenizer import tokenizer_files
from gptmap.model.config import NEW_TOKENS, ModelConfig
from gptmap.model.logical import Model
from gptmap.model.table import Task
from gptmap.training.parts import build_model
from gptmap.training.recipes import Recipe


def read_start(recipe: Recipe, task: Task) -> Model:
    source, config = recipe.model.source, recipe.model.config
    if is_popxl(source):
        model = PopxlSource(source, config).read()[0]
    else:
        opened = open_source(source, config, cache_dir=recipe.model.cache_dir)
        architecture = opened.config.architecture
        model = read_model(opened, architecture.layout_for(Task.CLASSIFICATION if opened.config.classes else task))
        model.run_checks()
    if model.config.architecture.layout_for(task).task is not task:
        raise GptmapError(f"No IPU graph has a {model.config.architecture.title} classifier. Use GPT-2.")
    return model


def class_numbers(labels: Sequence[Any], config: ModelConfig) -> dict[str, int]:
    """A trained head keeps its classes. Otherwise numbers stand for themselves, and names are sorted."""
    if all(isinstance(label, int) for label in labels):
        count = config.classes or max(2, max(labels, default=0) + 1)
        classes = {str(number): number for number in range(min(count, 2**16))}
        classes.update({"False": 0, "True": 1} if any(isinstance(label, bool) for label in labels) else {})
    elif config.classes:
        classes = {str(name): int(number) for number, name in config.fields.get("id2label", {}).items()}
    else:
        classes = {name: number for number, name in enumerate(sorted(set(map(str, labels))))}
    unknown = sorted(set(map(str, labels)) - set(classes))
    if unknown:
        raise GptmapError(f"The labels {', '.join(unknown[:5])} are not among the classes {', '.join(classes)}.")
    return classes


def torch_model(model: Model, task: Task, classes: Mapping[str, int], seed: int) -> Any:
    layout, is_new = model.config.architecture.layout_for(task), not model.config.classes
    if classes and is_new:
        names = {str(number): name for name, number in classes.items()}
        model = replace(model, config=model.config.updated(id2label=names))
    model = retarget(model, layout, len(set(classes.values())) if classes and is_new else None, seed)
    module = build_model(model.config, layout)
    live.fill(module, model)
    return module


def load_tokenizer(recipe: Recipe, model: Model, task: Task) -> Any:
    name, files = str(recipe.dataset.tokenizer), model.tokenizer
    if name != recipe.model.source:
        files = tokenizer_files(local_path(name) or Repository(name, cache_dir=recipe.dataset.cache_dir).folder)
    if not {"vocab.json", "tokenizer.json"} & set(files):
        raise GptmapError(f"{name} has no tokenizer files. Name a tokenizer with dataset.tokenizer.")
    tokenizer = GPT2TokenizerFast.from_pretrained(str(Path(next(iter(files.values()))).parent))
    config = model.config.with_new_tokens() if task is Task.CLASSIFICATION else model.config
    if task is Task.CLASSIFICATION:
        for role, token in NEW_TOKENS.items():  # one at a time, since some releases sort them
            tokenizer.add_special_tokens({role: token})
    if len(tokenizer) > config.sizes.vocab or (task is Task.CLASSIFICATION and len(tokenizer) != config.sizes.vocab):
        raise GptmapError(f"The tokenizer has {len(tokenizer)} tokens, and the model {config.sizes.vocab}.")
    return tokenizer
