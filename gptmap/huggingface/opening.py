"""Reading a source's headers, and finding the config that goes with them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from gptmap.architectures import ARCHITECTURES, parse_config
from gptmap.errors import GptmapError, warn
from gptmap.formats.diagnosis import foreign_folder
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec
from gptmap.huggingface.companions import companions_in
from gptmap.huggingface.configs import CONFIG, FoundConfig, config_in, config_of, unwrapped
from gptmap.huggingface.folders import Folder, Place
from gptmap.huggingface.headers import OPTIMIZER_KEYS, Contents, NotFetched, SafetensorsReader, as_saved, read_contents
from gptmap.huggingface.hub import Repository
from gptmap.huggingface.optimizer_files import OPTIMIZER_FILES
from gptmap.huggingface.weight_files import STANDARD_FILES, WeightFiles, weight_files
from gptmap.kinds import HasStateDict
from gptmap.model.config import ModelConfig
from gptmap.model.logical import Origin
from gptmap.spelling import option


class NoConfigError(GptmapError):
    """The source has no config, and none was given."""


@dataclass(frozen=True)
class Opened:
    contents: Contents
    found: FoundConfig
    origin: Origin
    folder: Folder | None = None
    has_headers: bool = True

    @property
    def companions(self) -> dict[str, Path]:
        return companions_in(self.folder.path) if self.folder else {}

    @property
    def has_optimizer(self) -> bool:
        is_beside = self.folder is not None and any(map(self.folder.has, OPTIMIZER_FILES))
        return is_beside or any(self.contents.saved.get(key) is not None for key in OPTIMIZER_KEYS)


@dataclass(frozen=True)
class Opener:
    given_config: FoundConfig | None  # wins over the source's own
    fallback_config: FoundConfig | None
    headers_only: bool
    read_safetensors: SafetensorsReader

    def open_files(self, place: Place) -> Opened:
        folder, found = place.folder, self.given_config
        if not found and _is_standard(place):
            found = config_in(folder)  # first, so that another architecture is refused before its weights are fetched
        chosen = weight_files(place)
        is_fetched = all((folder.path / name).exists() for name in chosen.names)
        if self.headers_only and isinstance(folder, Repository) and not is_fetched:
            return _open_unfetched(folder, chosen, found or config_in(folder))

        files = [SourceFile(folder.fetch(name)) for name in chosen.names]
        contents = read_contents(files, str((chosen.index_file or files[0]).path), self.read_safetensors)
        found = found or self._config_for(contents, folder)
        origin = Origin((*files, *found.files), None if place.file else folder.path)
        return Opened(contents, found, origin.including(chosen.index_file) if chosen.index_file else origin, folder)

    def open_in_memory(self, source: object) -> Opened:
        found = self.given_config
        if isinstance(source, HasStateDict):
            if not found and (hasattr(unwrapped(source), "config") or not self.fallback_config):
                found = FoundConfig(config_of(source))
            source = source.state_dict()
        contents = Contents(as_saved(source, "The source"), "The state dict")
        found = found or self._config_for(contents, None)
        return Opened(contents, found, Origin(found.files, in_memory=True))

    def _config_for(self, contents: Contents, folder: Folder | None) -> FoundConfig:
        for architecture in ARCHITECTURES:
            embedded = architecture.conventions.embedded_config(contents.saved)
            if embedded:
                return FoundConfig(parse_config(embedded, f"the arguments saved in {contents.where}"))
        if folder and folder.has(CONFIG):
            return config_in(folder)
        if self.fallback_config:
            return self.fallback_config
        if folder:
            folder.check_reached()
        foreign = foreign_folder(str(folder), folder.names) if folder else ""
        raise NoConfigError(
            foreign or f"{contents.where} comes with no {CONFIG}.\nName the model's config with {option('config')}."
        )


def _is_standard(place: Place) -> bool:
    """Whether it is a folder as transformers saves one."""
    return not place.file and place.folder.has(CONFIG) and any(map(place.folder.has, STANDARD_FILES))


def _open_unfetched(repository: Repository, chosen: WeightFiles, found: FoundConfig) -> Opened:
    has_headers = all(name.endswith(".safetensors") for name in chosen.names)
    if has_headers:
        specs = [spec for name in chosen.names for spec in repository.header(name)]
    else:
        warn(f"{repository} has only torch files, which have no header to fetch. Its tensors are not checked.")
        specs = _implied_tensors(found.config)
    contents = Contents({spec.name: NotFetched(spec) for spec in specs}, str(repository))
    return Opened(contents, found, Origin(), repository, has_headers)


def _implied_tensors(config: ModelConfig) -> list[ArraySpec]:
    config = replace(config, classes=len(config.labels or ()) or 2)  # transformers' default
    shapes = config.architecture.table.hf_shapes(config.default_layout, config.sizes)
    return [ArraySpec(name, shape, "float32") for name, shape in shapes.items()]
