"""Opening a Hugging Face model: a path, a Hub id, an adapter, a live model or a state dict."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from gptmap.architectures import ARCHITECTURES, parse_config
from gptmap.errors import GptmapError, warn
from gptmap.formats.diagnosis import foreign_folder
from gptmap.formats.safetensors import read_safetensors
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec
from gptmap.huggingface.adapter_merge import merge_adapter
from gptmap.huggingface.adapter_reader import Adapter, has_adapter, names_adapter, read_adapter
from gptmap.huggingface.companions import companions_in, preferring
from gptmap.huggingface.configs import CONFIG, FoundConfig, config_in, config_of, read_config, unwrapped
from gptmap.huggingface.folders import Folder, check_no_revision, locate
from gptmap.huggingface.headers import Contents, NotFetched, SafetensorsReader, as_saved, read_contents
from gptmap.huggingface.hub import Repository
from gptmap.huggingface.naming import Ignoring, names_of
from gptmap.huggingface.optimizer_files import OPTIMIZER_FILES
from gptmap.huggingface.regularising import Source, regularise, sized_by_tensors
from gptmap.huggingface.selecting import OPTIMIZER_KEYS, select
from gptmap.huggingface.weight_files import STANDARD_FILES, WeightFiles, has_weights, weight_files
from gptmap.kinds import ConfigLike, Globs, HasStateDict, PathLike, TorchLike
from gptmap.model.logical import Origin
from gptmap.spelling import option


class NoConfigError(GptmapError):
    """The source has no config, and none was given."""


@dataclass(frozen=True)
class Choice:
    """Which of a source's tensors make the model."""

    prefix: str | None = None
    ignore: Globs | None = None
    adapter: PathLike | None = None

    def refuse_for_popxl(self) -> None:
        given = [option(name) for name, value in vars(self).items() if value]
        if given:
            raise GptmapError(f"{' and '.join(given)} can only go with a Hugging Face source, and this is a PopXL one.")


@dataclass(frozen=True)
class Reading:
    """How a source is to be read."""

    config: ConfigLike | FoundConfig | None = None
    revision: str | None = None
    choice: Choice = Choice()
    fallback_config: FoundConfig | None = None  # for a source that has none
    headers_only: bool = False  # fetch no weights from the Hub
    ignoring: Ignoring | None = None  # shared by several sources, whose reader then reports the unused globs
    cache_dir: str | None = None
    read_safetensors: SafetensorsReader = read_safetensors


@dataclass(frozen=True)
class _Opened:
    contents: Contents
    found: FoundConfig
    origin: Origin
    folder: Folder | None = None
    has_headers: bool = True


def open_source(source: TorchLike, reading: Reading = Reading()) -> Source:
    given = None if reading.config is None else read_config(reading.config)
    adapter = None
    if reading.choice.adapter is not None:
        adapter = read_adapter(locate(reading.choice.adapter, cache_dir=reading.cache_dir)[0], reading.read_safetensors)
    if isinstance(source, (str, os.PathLike)):
        folder, name, adapter = _locate_base(source, adapter, reading)
        opened = _open_files(folder, name, given, reading)
    else:
        check_no_revision(reading.revision)
        opened = _open_in_memory(source, given, reading)
    return _as_source(opened, adapter, reading)


def _locate_base(
    source: PathLike, adapter: Adapter | None, reading: Reading
) -> tuple[Folder, str | None, Adapter | None]:
    """A source that is an adapter brings its own base model."""
    folder, name = locate(source, reading.revision, reading.cache_dir)
    is_adapter = names_adapter(name) if name else has_adapter(folder) and not has_weights(folder)
    if is_adapter and adapter:
        raise GptmapError(f"{folder} is an adapter itself. With {option('adapter')}, the source is the base model.")
    if is_adapter:
        adapter = read_adapter(folder, reading.read_safetensors)
        folder, name = adapter.locate_base(reading.cache_dir)
    elif has_adapter(folder) and not adapter:
        warn(
            f"{folder} holds an adapter beside its full weights, which may have it merged already. They are read as "
            f"they are. To merge it, pass {option('adapter', str(folder))}."
        )
    return folder, name, adapter


def _open_files(folder: Folder, name: str | None, given: FoundConfig | None, reading: Reading) -> _Opened:
    own = None
    if not given and CONFIG in folder.names and (name is None and any(file in folder.names for file in STANDARD_FILES)):
        own = config_in(folder)  # first, so that another architecture is refused before its weights are fetched
    chosen = weight_files(folder, name)
    is_fetched = all((folder.path / file).exists() for file in chosen.names)
    if reading.headers_only and isinstance(folder, Repository) and not is_fetched:
        return _open_unfetched(folder, chosen, given or own or config_in(folder))
    files = [SourceFile(folder.fetch(file)) for file in chosen.names]
    where = str(chosen.index_file.path if chosen.index_file else files[0].path)
    contents = read_contents(files, where, reading.read_safetensors)
    found = given or own or _embedded_config(contents) or _config_beside(folder, contents, reading)
    origin = Origin((*files, *found.files), None if name else folder.path)
    return _Opened(contents, found, origin.including(chosen.index_file) if chosen.index_file else origin, folder)


def _open_unfetched(repository: Repository, chosen: WeightFiles, found: FoundConfig) -> _Opened:
    has_headers = all(name.endswith(".safetensors") for name in chosen.names)
    if has_headers:
        specs = [spec for name in chosen.names for spec in repository.header(name)]
    else:
        repository.check_reached()
        warn(f"{repository} has only torch files, which have no header to fetch. Its tensors are not checked.")
        config = replace(found.config, classes=len(found.config.labels or ()) or 2)
        shapes = config.architecture.table.hf_shapes(config.default_layout, config.sizes)
        specs = [ArraySpec(name, shape, "float32") for name, shape in shapes.items()]
    contents = Contents({spec.name: NotFetched(spec) for spec in specs}, str(repository))
    return _Opened(contents, found, Origin(), repository, has_headers)


def _open_in_memory(source: object, given: FoundConfig | None, reading: Reading) -> _Opened:
    if isinstance(source, HasStateDict):
        has_own = hasattr(unwrapped(source), "config") or not reading.fallback_config
        given = given or (FoundConfig(config_of(source)) if has_own else None)
        source = source.state_dict()
    contents = Contents(as_saved(source, "The source"), "The state dict")
    found = given or _embedded_config(contents) or _config_beside(None, contents, reading)
    return _Opened(contents, found, Origin(found.files, in_memory=True))


def _embedded_config(contents: Contents) -> FoundConfig | None:
    for architecture in ARCHITECTURES:
        raw = architecture.conventions.embedded_config(contents.saved, contents.where)
        if raw:
            return FoundConfig(parse_config(raw, f"the arguments saved in {contents.where}"))
    return None


def _config_beside(folder: Folder | None, contents: Contents, reading: Reading) -> FoundConfig:
    if folder and CONFIG in folder.names:
        return config_in(folder)
    if reading.fallback_config:
        return reading.fallback_config
    foreign = foreign_folder(folder.path) if folder else ""
    raise NoConfigError(
        foreign or f"{contents.where} comes with no {CONFIG}.\nName the model's config with {option('config')}."
    )


def _as_source(opened: _Opened, adapter: Adapter | None, reading: Reading) -> Source:
    contents, config, folder = opened.contents, opened.found.config, opened.folder
    prefix, ignoring = reading.choice.prefix, reading.ignoring or Ignoring(reading.choice.ignore)
    selected = select(contents, names_of(config.architecture), prefix, ignoring)
    has_optimizer_file = folder is not None and any(name in folder.names for name in OPTIMIZER_FILES)
    source = replace(
        regularise(selected, config, contents.saved),
        origin=replace(opened.origin, reading=repr((prefix, ignoring.globs))),
        companions=preferring(companions_in(folder.path if folder else None), opened.found.companions),
        torch_files=contents.torch_files,
        has_optimizer=has_optimizer_file or any(contents.saved.get(key) is not None for key in OPTIMIZER_KEYS),
        has_headers=opened.has_headers,
    )
    if adapter:
        source = merge_adapter(source, adapter, ignoring)
    if not reading.ignoring:
        ignoring.warn_of_unused()
    return sized_by_tensors(source, expects_new_size=adapter is not None)
