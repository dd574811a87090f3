"""Opening a Hugging Face model: a path, a Hub id, an adapter, a live model or a state dict."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from gptmap.errors import GptmapError
from gptmap.formats.safetensors import read_safetensors
from gptmap.huggingface.adapter_merge import merge_adapter
from gptmap.huggingface.adapter_reader import Adapter, has_adapter, is_adapter, read_adapter
from gptmap.huggingface.companions import preferring
from gptmap.huggingface.configs import FoundConfig, read_config
from gptmap.huggingface.folders import Place, check_no_revision, locate
from gptmap.huggingface.headers import SafetensorsReader
from gptmap.huggingface.hub import waiting_once
from gptmap.huggingface.naming import Ignoring, names_of
from gptmap.huggingface.opening import Opened, Opener
from gptmap.huggingface.regularising import Source, regularise, sized_by_tensors
from gptmap.huggingface.selecting import select
from gptmap.huggingface.weight_files import weight_files
from gptmap.kinds import ConfigLike, Globs, PathLike, TorchLike
from gptmap.spelling import option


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


@waiting_once()
def open_source(source: TorchLike, reading: Reading = Reading()) -> Source:
    """Locate it, read its headers, pick the model's tensors, regularise them, and merge any adapter."""
    ignoring = reading.ignoring or Ignoring(reading.choice.ignore)
    opened, adapter = _open(source, reading)
    regular = _regular_source(opened, reading.choice.prefix, ignoring)
    if adapter:
        regular = merge_adapter(regular, adapter, ignoring)
    if not reading.ignoring:
        ignoring.warn_of_unused()
    return sized_by_tensors(regular)


def _open(source: TorchLike, reading: Reading) -> tuple[Opened, Adapter | None]:
    given_config = None if reading.config is None else read_config(reading.config)
    opener = Opener(given_config, reading.fallback_config, reading.headers_only, reading.read_safetensors)
    if isinstance(source, (str, os.PathLike)):
        base, adapter = _base_and_adapter(locate(source, reading.revision, reading.cache_dir), reading)
        return opener.open_files(base), adapter
    check_no_revision(reading.revision)
    return opener.open_in_memory(source), _chosen_adapter(reading)


def _base_and_adapter(place: Place, reading: Reading) -> tuple[Place, Adapter | None]:
    """A source that is an adapter brings its own base model."""
    if not is_adapter(place):
        adapter = _chosen_adapter(reading)
    elif reading.choice.adapter is None:
        adapter = read_adapter(place, reading.read_safetensors)
        place = adapter.locate_base(reading.cache_dir)
    else:
        raise GptmapError(
            f"{place.folder} is an adapter itself. With {option('adapter')}, the source is the base model."
        )
    _check_no_adapter_beside(place, adapter)
    return place, adapter


def _check_no_adapter_beside(place: Place, adapter: Adapter | None) -> None:
    """transformers applies an adapter that lies beside full weights, and yet they may hold it already."""
    folder = place.folder
    is_chosen = adapter is not None and adapter.files[0].path.parent.samefile(folder.path)
    if has_adapter(folder) and not place.file and not is_chosen:
        weights = weight_files(place)
        file = weights.index_file.path if weights.index_file else folder.path / weights.names[0]
        once_fetched = "" if file.exists() else ", once it is downloaded"
        raise GptmapError(
            f"{folder} holds an adapter beside full weights, which may have it merged already.\n"
            f"To merge it, pass {option('adapter', str(folder))}. For the weights alone, name {file} as the "
            f"source{once_fetched}."
        )


def _chosen_adapter(reading: Reading) -> Adapter | None:
    if reading.choice.adapter is None:
        return None
    return read_adapter(locate(reading.choice.adapter, cache_dir=reading.cache_dir), reading.read_safetensors)


def _regular_source(opened: Opened, prefix: str | None, ignoring: Ignoring) -> Source:
    contents, config = opened.contents, opened.found.config
    selected = select(contents, names_of(config.architecture), prefix, ignoring)
    return replace(
        regularise(selected, config, contents.saved),
        origin=replace(opened.origin, reading=repr((prefix, ignoring.globs))),
        companions=preferring(opened.companions, opened.found.companions),
        torch_files=contents.torch_files,
        has_optimizer=opened.has_optimizer,
        has_headers=opened.has_headers,
    )
