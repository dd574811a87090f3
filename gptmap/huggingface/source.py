"""A Hugging Face model as it comes, made regular: one spelling of each name, one orientation, one config."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from gptmap.errors import GptmapError, warn
from gptmap.formats.stored import ArraySpec, MemoryArray, Stored
from gptmap.huggingface.configs import FoundConfig, config_of, nanogpt_config, read_config
from gptmap.huggingface.files import OPTIMIZER_FILES, STANDARD_FILES, Tensors, find_weights, read_weights, unwrap
from gptmap.huggingface.hub import NotFetched, Repository, local_path
from gptmap.huggingface.names import EMBEDDING, HEAD, HEAD_BIAS, SCORE, Flipped, by_bare_name, stored_out_in
from gptmap.huggingface.table import hf_shapes
from gptmap.huggingface.tokenizer import tokenizer_files
from gptmap.model.config import NEW_TOKENS, ModelConfig
from gptmap.model.logical import Origin


@dataclass(frozen=True)
class Source:
    config: ModelConfig
    tensors: Mapping[str, Stored]
    origin: Origin
    tokenizer: Mapping[str, Path] = field(default_factory=dict)
    strays: tuple[str, ...] = ()
    flipped: frozenset[str] = frozenset()  # stored (out, in) against transformers' custom
    implied: frozenset[str] = frozenset()  # no parameters of their own: absent biases, a tied head
    has_optimizer: bool = False  # in its file or beside it


def open_source(
    source: Any,
    config: Any = None,
    revision: str | None = None,
    headers_only: bool = False,
    cache_dir: str | None = None,
) -> Source:
    """From a path, a Hub id, a live model or a state dict."""
    is_named = isinstance(source, (str, os.PathLike))
    path = local_path(source) if is_named else None
    if revision and (path or not is_named):
        raise GptmapError("--revision applies to a Hub id, and the source is local.")
    given = None if config is None else read_config(config)
    if path:
        return _open_files(path, given)
    if is_named:
        return _open_repository(Repository(source, revision, cache_dir), given, headers_only)
    if hasattr(source, "state_dict"):
        given, source = given or FoundConfig(config_of(source)), source.state_dict()
    return _regular(unwrap(source, "The source"), given, Origin(in_memory=True), None, "The state dict")


def _open_repository(repository: Repository, given: FoundConfig | None, headers_only: bool) -> Source:
    given = given or read_config(repository.folder)  # refuses another architecture before its weights are fetched
    if not headers_only or (repository.folder / "model.safetensors").exists():
        return _open_files(repository.fetch_weights(), given)
    headers = repository.headers()
    if headers is None:
        warn(f"{repository.name} has only torch files, which have no header to fetch. Its tensors are not checked.")
        shapes = hf_shapes(replace(given.config, classes=2), given.config.default_layout)
        headers = {name: NotFetched(ArraySpec(name, shape, "float32")) for name, shape in shapes.items()}
    return _regular(Tensors(headers), given, Origin(), repository.folder, repository.name)


def _open_files(path: Path, given: FoundConfig | None) -> Source:
    weights = find_weights(path)
    folder = weights.parent
    has_config = not given and (folder / "config.json").exists()
    if has_config and weights.name in STANDARD_FILES:
        given = read_config(folder)  # first, since a config is refused sooner than torch is imported
    tensors = read_weights(weights)
    if has_config and not given and not tensors.model_args:
        given = read_config(folder)
    return _regular(tensors, given, Origin(tensors.files, path if path.is_dir() else None), folder, str(weights))


def _regular(found: Tensors, given: FoundConfig | None, origin: Origin, folder: Path | None, where: str) -> Source:
    tensors = by_bare_name(found.by_name)
    if not given and not found.model_args:
        raise GptmapError(f"{where} comes with no config.json.\nName the model's config with --config (config=).")
    config, config_folder = given or FoundConfig(nanogpt_config(found.model_args, where))
    flipped = stored_out_in(tensors, config.sizes.hidden, config.sizes.inner)
    tensors.update({name: Flipped(tensors[name]) for name in flipped if len(tensors[name].shape) == 2})
    implied = _tie(tensors, config)
    if found.model_args.get("bias", True) is False:
        shapes = hf_shapes(config, config.default_layout)
        absent = [name for name in shapes if name.endswith(".bias") and name not in tensors]
        implied.update({name: MemoryArray(name, np.zeros(shapes[name], np.float32)) for name in absent})
    tensors.update(implied)
    config = _sized_by_tensors(config, tensors)
    tokenizer = tokenizer_files(folder) or tokenizer_files(config_folder)
    has_optimizer = found.has_optimizer or any(folder and (folder / name).exists() for name in OPTIMIZER_FILES)
    no_parameters = frozenset(implied) - {EMBEDDING}
    return Source(config, tensors, origin, tokenizer, found.strays, flipped, no_parameters, has_optimizer)


def _tie(tensors: Mapping[str, Stored], config: ModelConfig) -> dict[str, Stored]:
    """The half of a tied pair that was not saved. transformers 4 leaves a true tie_word_embeddings out."""
    tied, by_default = config.fields.get("tie_word_embeddings"), config.architecture.tied_head
    if HEAD in tensors and EMBEDDING not in tensors and (by_default if tied is None else tied):
        return {EMBEDDING: tensors[HEAD]}
    if EMBEDDING in tensors and HEAD not in tensors and HEAD_BIAS in tensors and not by_default and tied is not False:
        return {HEAD: tensors[EMBEDDING]}
    return {}


def _sized_by_tensors(config: ModelConfig, tensors: Mapping[str, Stored]) -> ModelConfig:
    rows = {name: tensor.shape[0] for name, tensor in tensors.items() if len(tensor.shape) == 2 and all(tensor.shape)}
    vocab, stated = rows.get(EMBEDDING, config.sizes.vocab), config.sizes.vocab
    if EMBEDDING in rows and rows.get(HEAD, vocab) != vocab:
        raise GptmapError(
            f"The embedding has {vocab} rows and the head has {rows[HEAD]}.\n"
            "Resize both with resize_token_embeddings(), and save the model again."
        )
    if SCORE in tensors:
        config = replace(config, classes=rows.get(SCORE, 1))
        if vocab == stated + len(NEW_TOKENS) and "pad_token_id" not in config.fields:
            return config.with_new_tokens()  # the config is the base model's
    if vocab != stated:
        warn(f"The config says vocab_size = {stated}, but the embedding has {vocab} rows. Using {vocab}.")
    return config.updated(vocab_size=vocab)
