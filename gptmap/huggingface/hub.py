"""Fetching from the Hub: the small files first, then one weight format."""

from __future__ import annotations

import os
import re
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.safetensors import spec_of
from gptmap.formats.stored import ArraySpec, Stored
from gptmap.huggingface.files import INDEX, STANDARD_FILES, read_index
from gptmap.huggingface.tokenizer import TOKENIZER_FILES

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def local_path(source: str | os.PathLike[str]) -> Path | None:
    """The existing path, or None for a Hub id."""
    path = Path(os.path.expanduser(source))
    if os.fspath(source) and path.exists():
        return path
    if isinstance(source, str) and HUB_ID.fullmatch(source):
        return None
    raise GptmapError(f"{os.fspath(source) or 'An empty path'} does not exist.")


class Repository:
    """A model on the Hub, held at one commit."""

    def __init__(self, name: str, revision: str | None = None, cache_dir: str | None = None) -> None:
        self.name, self.revision, self._cache_dir = name, revision, cache_dir
        self.folder = self._fetch(["config.json", *TOKENIZER_FILES])
        self.revision = self.folder.name

    def fetch_weights(self) -> Path:
        for name in STANDARD_FILES:
            path = self.folder / name
            if not path.exists():
                self._fetch([name])
            if path.exists():
                if name.endswith(INDEX):
                    self._fetch(sorted(set(read_index(path).values())))
                return path
        raise GptmapError(f"{self.name} on the Hub has neither model.safetensors nor pytorch_model.bin.")

    def headers(self) -> dict[str, Stored] | None:
        """The tensors without their values. None if there are no safetensors, whose headers can be fetched alone."""
        from huggingface_hub import get_safetensors_metadata
        from huggingface_hub.utils import NotASafetensorsRepoError  # type: ignore[attr-defined]

        with self._explained():
            try:
                files = get_safetensors_metadata(self.name, revision=self.revision).files_metadata.values()
            except NotASafetensorsRepoError:
                return None
        tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
        return {name: NotFetched(spec_of(name, tensor.shape, tensor.dtype)) for name, tensor in tensors.items()}

    def _fetch(self, names: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        with self._explained():
            folder = snapshot_download(
                self.name, revision=self.revision, cache_dir=self._cache_dir, allow_patterns=names
            )
        return Path(folder)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except GptmapError:
            raise
        except Exception as error:  # the client's errors have no common base, and change with its HTTP library
            at = f" at revision {self.revision}" if self.revision else ""
            reason = str(error).strip().partition("\n")[0].replace("Got: ", "")
            raise GptmapError(
                f"{self.name} is no local path, and could not be fetched from the Hub{at}.\n{reason}"
            ) from error


class NotFetched(Stored):
    def __init__(self, spec: ArraySpec) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        raise GptmapError(f"Only the header of {self.name} was fetched.")
