"""Loading the model and the tokenizer that a fine-tune starts from, through gptmap's own readers."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Mapping, Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from gptmap.architectures.gpt2 import mapping as gpt2
from gptmap.architectures.gpt2.config import NEW_TOKENS
from gptmap.architectures.gptj import mapping as gptj
from gptmap.bridge.popxl_source import CheckpointOptions, open_popxl
from gptmap.errors import GptmapError, listed
from gptmap.huggingface import live
from gptmap.huggingface.assembly import assemble_model
from gptmap.huggingface.encoding import load_codec
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.huggingface.tokenizer import tokenizer_files_at
from gptmap.ipu.checkpoint import is_popxl
from gptmap.ipu.target import retarget
from gptmap.model.config import ModelConfig
from gptmap.model.table import Task
from gptmap.model.unsharded import Model
from gptmap.training.components import build_model
from gptmap.training.recipes import Recipe

MOST_CLASSES = 2**16


def read_start(recipe: Recipe, task: Task) -> Model:
    source = recipe.model.source
    config = recipe.model.config
    if is_popxl(source):
        checkpoint = open_popxl(source, CheckpointOptions(config))
        checkpoint.check_config(allow_mismatch=False)
        model, _ = checkpoint.read()
    else:
        opened = open_source(source, SourceOptions(config, cache_dir=recipe.model.cache_dir))
        own_task = Task.CLASSIFICATION if opened.config.classes else task
        model = assemble_model(opened, opened.config.model_type.layout_for(own_task))
    model_type = model.config.model_type
    if model_type.plain_name not in (gpt2.MODEL_TYPE.name, gptj.MODEL_TYPE.name):
        raise GptmapError(f"gptmap fine-tunes GPT-2 and GPT-J. For {model_type.title}, use transformers' Trainer.")
    if model_type.layout_for(task).task is not task:
        raise GptmapError(f"No IPU graph has a {model_type.title} classifier. Use GPT-2.")
    model.run_checks()
    return model


def class_numbers(labels: Sequence[str | int | None], config: ModelConfig) -> dict[str, int]:
    """Map each label in the data to its class number.

    A model that is already a classifier keeps its numbering. Otherwise integer labels are used as they are, and text
    labels are numbered in sorted order.
    """
    numbers = [label for label in labels if isinstance(label, int)]
    if len(numbers) == len(labels):
        count = config.classes or max(2, max(numbers, default=0) + 1)
        if count > MOST_CLASSES:
            raise GptmapError(
                f"The label {count - 1} would make {count:,} classes. Number them from 0, or write the labels as texts."
            )
        classes = {str(number): number for number in range(count)}
        classes.update({"False": 0, "True": 1} if any(isinstance(label, bool) for label in labels) else {})
    elif config.classes:
        classes = {name: number for number, name in enumerate(config.labels or ())}
    else:
        classes = {name: number for number, name in enumerate(sorted(set(map(str, labels))))}
    if not config.classes:
        _check_spellings(classes)
    unknown = sorted(set(map(str, labels)) - set(classes))
    if unknown:
        raise GptmapError(f"The labels {listed(unknown)} are not among the classes {listed(list(classes))}.")
    return classes


def _check_spellings(names: Iterable[str]) -> None:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(name.strip().casefold(), []).append(name)
    clashes = [" and ".join(map(repr, own)) for own in spellings.values() if len(own) > 1]
    if clashes:
        raise GptmapError(f"Some labels differ only in case or spaces: {listed(clashes)}. Spell each in one way.")


def torch_model(model: Model, task: Task, classes: Mapping[str, int], seed: int, pad_id: int) -> PreTrainedModel:
    layout = model.config.model_type.layout_for(task)
    is_new = not model.config.classes
    if classes and is_new:
        names = {str(number): name for name, number in classes.items()}
        model = replace(model, config=model.config.updated(id2label=names))
    model = retarget(model, layout, len(set(classes.values())) if classes and is_new else None, seed)
    module = build_model(model.config.updated(pad_token_id=pad_id) if classes else model.config, layout)
    live.fill(module, open_source(module), model)
    return module


def load_tokenizer(recipe: Recipe, model: Model, task: Task) -> PreTrainedTokenizerBase:
    """Load the model's own tokenizer, or the recipe's. For a classifier, add the tokens PAD, SEP and CLS to it."""
    name = str(recipe.dataset.tokenizer)
    files = model.tokenizer_files
    if name != recipe.model.source:
        files = tokenizer_files_at(name, recipe.dataset.cache_dir)
    codec = load_codec(files, model.config)
    if codec is None:
        raise GptmapError(f"{name} has no tokenizer files. Name a tokenizer with dataset.tokenizer.")
    tokenizer = codec.tokenizer
    if tokenizer.eos_token_id is None and task is not Task.CLASSIFICATION:
        raise GptmapError(f"The tokenizer of {name} has no eos_token, which must end each text. Give it one.")
    config = model.config.with_new_tokens() if task is Task.CLASSIFICATION else model.config
    if task is Task.CLASSIFICATION:
        for role, token in NEW_TOKENS.items():  # one at a time, since some releases sort them
            tokenizer.add_special_tokens({role: token})
        # A trained classifier may pad with a token of its own.
        if model.config.classes and "pad_token_id" in config.other:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(config.other.get("pad_token_id"))
    if len(tokenizer) > config.vocab_size or (task is Task.CLASSIFICATION and len(tokenizer) != config.vocab_size):
        raise GptmapError(f"The tokenizer has {len(tokenizer)} tokens, and the model {config.vocab_size}.")
    return tokenizer
