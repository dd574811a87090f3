"""Opening a Hugging Face model: a path, a Hub id, an adapter, a live model or a state dict."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Sequence, cast

from gptmap.architectures import MODEL_TYPES, parse_config
from gptmap.errors import GptmapError, option, warn
from gptmap.formats.diagnosis import foreign_folder
from gptmap.formats.safetensors import read_safetensors
from gptmap.formats.sharded import ShardsReader, read_shards
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec
from gptmap.formats.tokenizer_files import preferring, tokenizer_files_in
from gptmap.huggingface.configs import CONFIG, ModelDescription, config_in, config_of, read_config, unwrapped
from gptmap.huggingface.hub import (
    Folder,
    LocalFolder,
    Location,
    Repository,
    check_no_revision,
    locate,
    retrying,
    waiting_once,
)
from gptmap.huggingface.lora import Adapter, has_adapter, is_adapter, merge_adapter, read_adapter, split_live_adapter
from gptmap.huggingface.optimizer_reader import OPTIMIZER_FILES
from gptmap.huggingface.state_dict import HfStateDict, normalise_tensors, sized_by_tensors
from gptmap.huggingface.tensor_names import IgnoreGlobs, select
from gptmap.huggingface.tokenizer import read_tokenizer
from gptmap.huggingface.weight_files import (
    OPTIMIZER_KEYS,
    STANDARD_FILES,
    FileContents,
    SafetensorsReader,
    Saved,
    UnfetchedTensor,
    as_saved,
    read_contents,
    read_sharded,
    weight_files,
)
from gptmap.kinds import ConfigLike, Globs, HasStateDict, PathLike, TokenizerLike, TorchLike
from gptmap.model.config import ModelConfig
from gptmap.model.unsharded import Origin

INNER_FOLDER = re.compile(r"(global_step|pytorch_model_fsdp_)[0-9]+")


class NoConfigError(GptmapError):
    """The source has no config, and none was given."""


@dataclass(frozen=True)
class SourceOptions:
    """The options for reading a Hugging Face model, such as `config` and `revision` in the public functions."""

    config: ConfigLike | ModelDescription | None = None
    revision: str | None = None
    prefix: str | None = None
    ignore: Globs | None = None
    adapter: PathLike | None = None
    tokenizer: TokenizerLike | None = None
    fallback_config: ModelDescription | None = None  # for a source that has none
    headers_only: bool = False  # fetch no weights from the Hub
    shared_globs: IgnoreGlobs | None = None  # `ignore` for several sources, whose reader reports the unused globs
    cache_dir: str | None = None
    read_safetensors: SafetensorsReader = read_safetensors
    read_shards: ShardsReader = read_shards

    def refuse_for_popxl(self) -> None:
        given = [option(name) for name in ("prefix", "ignore", "adapter") if getattr(self, name)]
        if given:
            raise GptmapError(f"{' and '.join(given)} can only go with a Hugging Face source, and this is a PopXL one.")


@waiting_once()
@retrying
def open_source(source: TorchLike, options: SourceOptions = SourceOptions()) -> HfStateDict:
    """Open a Hugging Face model in any form, without reading its weights.

    This finds its files, reads their headers, picks the model's tensors, normalises them, and merges any adapter.
    """
    globs = options.shared_globs or IgnoreGlobs(options.ignore)
    description = None if options.config is None else read_config(options.config)
    folder: Folder | None = None
    # The optimizer may be in the same save, whose headers are then read only once.
    options = replace(options, read_shards=cast(ShardsReader, lru_cache(maxsize=None)(options.read_shards)))
    if isinstance(source, (str, os.PathLike)):
        location, adapter = _locate_base_and_adapter(source, options)
        folder = location.folder
        if not description and _is_standard(location):
            description = config_in(
                folder
            )  # first, so that another model type is refused before its weights are fetched
        contents = _read_headers(location, description, options)
        folder = _folder_with_config(folder, contents)
    else:
        check_no_revision(options.revision)
        is_peft = hasattr(source, "get_base_model") and hasattr(source, "peft_config")
        description = description or _config_of_live(cast(Any, source).get_base_model() if is_peft else source, options)
        if is_peft and options.adapter is None:
            tensors, adapter = split_live_adapter(source)
        else:
            tensors = source.state_dict() if isinstance(source, HasStateDict) else source
            adapter = _read_chosen_adapter(options)
        contents = FileContents(as_saved(tensors, "The source"), "The state dict", Origin(in_memory=True))
    description = description or _find_config(contents, folder, options)

    selected = select(contents, description.config, options.prefix, globs)
    state_dict = replace(
        normalise_tensors(selected, contents.saved),
        origin=contents.origin.including(*description.files),
        tokenizer_files=preferring(tokenizer_files_in(folder.path if folder else None), description.tokenizer_files),
        read_shards=options.read_shards,
        has_optimizer=_has_optimizer(contents, folder),
    )
    _check_has_last_shard(state_dict)
    if adapter:
        state_dict = merge_adapter(state_dict, adapter, globs)
    if options.tokenizer is not None:
        state_dict = replace(
            state_dict, tokenizer_files=preferring(read_tokenizer(options.tokenizer), state_dict.tokenizer_files)
        )
    if not options.shared_globs:
        globs.warn_of_unused()
    return sized_by_tensors(state_dict)


def _locate_base_and_adapter(source: PathLike, options: SourceOptions) -> tuple[Location, Adapter | None]:
    """Find the base model and the adapter, if there is one. An adapter's config says what its base model is."""
    location = locate(source, options.revision, options.cache_dir)
    if not is_adapter(location):
        adapter = _read_chosen_adapter(options)
    elif options.adapter is None:
        adapter = read_adapter(location, options.read_safetensors)
        location = adapter.locate_base(options.cache_dir)
    else:
        raise GptmapError(
            f"{location.folder} is an adapter itself. With {option('adapter')}, the source is the base model."
        )
    _check_no_adapter_beside(location, adapter)
    return location, adapter


def _read_chosen_adapter(options: SourceOptions) -> Adapter | None:
    if options.adapter is None:
        return None
    return read_adapter(locate(options.adapter, cache_dir=options.cache_dir), options.read_safetensors)


def _check_no_adapter_beside(location: Location, adapter: Adapter | None) -> None:
    """Refuse a folder that has both full weights and an adapter, since the adapter may or may not be merged already."""
    folder = location.folder
    is_chosen = adapter is not None and adapter.files[0].path.parent.samefile(folder.path)
    if has_adapter(folder) and not location.file and not is_chosen:
        weights = weight_files(location)
        file = weights.index_file.path if weights.index_file else folder.path / weights.names[0]
        once_fetched = "" if file.exists() else ", once it is downloaded"
        raise GptmapError(
            f"{folder} holds an adapter beside full weights, which may have it merged already.\n"
            f"To merge it, pass {option('adapter', str(folder))}. For the weights alone, name {file} as the "
            f"source{once_fetched}."
        )


def _is_standard(location: Location) -> bool:
    """Whether a folder has config.json and weights under transformers' usual file names."""
    return not location.file and location.folder.has(CONFIG) and any(map(location.folder.has, STANDARD_FILES))


def _read_headers(location: Location, description: ModelDescription | None, options: SourceOptions) -> FileContents:
    folder = location.folder
    is_whole_local_folder = isinstance(folder, LocalFolder) and not location.file
    if is_whole_local_folder and (sharded := read_sharded(folder.path, options.read_shards)):
        return sharded
    chosen = weight_files(location)
    is_fetched = all((folder.path / name).exists() for name in chosen.names)
    if options.headers_only and isinstance(folder, Repository) and not is_fetched:
        return _fetch_headers(folder, chosen.names, (description or config_in(folder)).config)
    files = [SourceFile(folder.fetch(name)) for name in chosen.names]
    contents = read_contents(files, str((chosen.index_file or files[0]).path), options.read_safetensors)
    index = [chosen.index_file] if chosen.index_file else []
    return replace(
        contents, origin=replace(contents.origin.including(*index), folder=None if location.file else folder.path)
    )


def _folder_with_config(folder: Folder, contents: FileContents) -> Folder:
    """Return the folder that has config.json. A Trainer keeps that one level above its FSDP or DeepSpeed shards."""
    outer = LocalFolder(folder.path.absolute().parent)
    is_inner = contents.origin.shards and INNER_FOLDER.fullmatch(folder.path.absolute().name) and not folder.has(CONFIG)
    return outer if is_inner and outer.has(CONFIG) else folder


def _check_has_last_shard(source: HfStateDict) -> None:
    """Refuse a sharded save whose embedding has too few rows, which means that the last rank's file is missing."""
    embedding = source.tensors.get(source.config.model_type.embedding_name)
    shards = source.origin.shards
    if shards is None or shards.records_shapes or embedding is None:
        return
    rows = embedding.flat_shape[0]
    if rows < source.config.vocab_size:
        raise GptmapError(
            f"The shards of {embedding.name} have {rows} rows, and the config has {source.config.vocab_size} tokens. "
            f"A rank after {shards.files[-1].path} is probably missing, or one of its files."
        )


def _fetch_headers(repository: Repository, file_names: Sequence[str], config: ModelConfig) -> FileContents:
    has_headers = all(name.endswith(".safetensors") for name in file_names)
    if has_headers:
        specs = [spec for name in file_names for spec in repository.header(name)]
    else:
        warn(f"{repository} has only torch files, which have no header to fetch. Its tensors are not checked.")
        config = replace(config, classes=len(config.labels or ()) or 2)  # transformers' default
        shapes = config.model_type.table.hf_shapes(config.default_layout, config.sizes)
        specs = [ArraySpec(name, shape, "float32") for name, shape in shapes.items()]
    tensors: Saved = {spec.name: UnfetchedTensor(spec) for spec in specs}
    return FileContents(tensors, str(repository), Origin(has_headers=has_headers))


def _config_of_live(source: object, options: SourceOptions) -> ModelDescription | None:
    has_own = hasattr(unwrapped(source), "config") or not options.fallback_config
    return ModelDescription(config_of(source)) if isinstance(source, HasStateDict) and has_own else None


def _find_config(contents: FileContents, folder: Folder | None, options: SourceOptions) -> ModelDescription:
    """Find a model's config in its weights file, or else in its folder, or else use the default in `options`."""
    for model_type in MODEL_TYPES:
        embedded = model_type.conventions.embedded_config(contents.saved)
        if embedded:
            return ModelDescription(parse_config(embedded, f"the arguments saved in {contents.where}"))
    if folder and folder.has(CONFIG):
        return config_in(folder)
    if options.fallback_config:
        return options.fallback_config
    if folder:
        folder.check_reached()
    foreign = foreign_folder(str(folder), folder.names) if folder else ""
    raise NoConfigError(
        foreign or f"{contents.where} comes with no {CONFIG}.\nName the model's config with {option('config')}."
    )


def _has_optimizer(contents: FileContents, folder: Folder | None) -> bool:
    is_beside = folder is not None and any(map(folder.has, OPTIMIZER_FILES))
    if folder and contents.origin.shards:
        return is_beside or bool(contents.origin.shards.optimizer_roots) or folder.has("optimizer_0")
    return is_beside or any(contents.saved.get(key) is not None for key in OPTIMIZER_KEYS)
