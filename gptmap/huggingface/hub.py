"""A model on the Hub. The Hub is asked once; if it gives no answer, the cache stands in."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Collection, Iterator

from gptmap.errors import GptmapError
from gptmap.formats.safetensors import spec_of
from gptmap.formats.stored import ArraySpec
from gptmap.huggingface.companions import is_companion
from gptmap.huggingface.hub_errors import is_local_fault, is_outage, is_wrong_request, refusal

if TYPE_CHECKING:
    from huggingface_hub.hf_api import ModelInfo

CONFIGS = ("config.json", "adapter_config.json")
# The first of these that a model has is fetched by the revision's name, which the cache then remembers.
LANDMARKS = (*CONFIGS, "tokenizer_config.json", "tokenizer.json", "vocab.json", ".gitattributes")

_outages: ContextVar[list[Exception] | None] = ContextVar("outages", default=None)


@contextmanager
def waiting_once() -> Iterator[None]:
    """Within this, a Hub that has failed to answer for one id is not waited for again."""
    outer = _outages.get()
    token = _outages.set([] if outer is None else outer)
    try:
        yield
    finally:
        _outages.reset(token)


class Repository:
    """Held at one commit. Its small files are fetched at once, and any other when it is asked for."""

    path: Path
    names: Collection[str]

    def __init__(self, name: str, revision: str | None = None, cache_dir: str | None = None) -> None:
        self._name, self._revision, self._cache_dir = name, revision, cache_dir
        self._failure: Exception | None = None
        answer = self._ask()
        if isinstance(answer, Exception):
            self._open_cached(answer)
        else:
            self._open_commit(answer)

    def __str__(self) -> str:
        return self._name

    @property
    def is_reached(self) -> bool:
        return self._failure is None

    def check_reached(self) -> None:
        if self._failure:
            raise self._refusal(self._failure) from self._failure

    def has(self, name: str) -> bool:
        return name in self.names

    def fetch(self, name: str) -> Path:
        if (self.path / name).exists():
            return self.path / name
        self.check_reached()
        if not self.has(name):
            raise GptmapError(f"{self._name} on the Hub has no {name}.")
        return self._download(name, self.path.name)

    def header(self, name: str) -> list[ArraySpec]:
        """The tensors of a safetensors file, which is not fetched."""
        from huggingface_hub import parse_safetensors_file_metadata

        self.check_reached()
        try:
            tensors = parse_safetensors_file_metadata(self._name, name, revision=self.path.name).tensors
        except Exception as error:
            raise self._refusal(error) from error
        return [spec_of(key, tensor.shape, tensor.dtype) for key, tensor in tensors.items()]

    def _ask(self) -> ModelInfo | Exception:
        from huggingface_hub import HfApi, constants

        outages = _outages.get()
        if outages:
            return outages[0]
        try:
            return HfApi().model_info(self._name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # the client's errors have no common base, and change with its HTTP library
            if outages is not None and is_outage(error):
                outages.append(error)
            return error

    def _open_commit(self, info: ModelInfo) -> None:
        self.names = sorted(file.rfilename for file in info.siblings or ())
        landmark = next(filter(self.has, LANDMARKS), None)
        if landmark is None:
            raise GptmapError(f"{self._name} on the Hub has no config.json.")
        snapshots = self._download(landmark, self._revision).parent.parent
        self.path = snapshots / str(info.sha)
        for name in self.names:
            if name in CONFIGS or is_companion(name):
                self.fetch(name)

    def _open_cached(self, failure: Exception) -> None:
        from huggingface_hub import try_to_load_from_cache

        self._failure = failure
        for name in () if is_wrong_request(failure) else LANDMARKS:
            cached = try_to_load_from_cache(self._name, name, cache_dir=self._cache_dir, revision=self._revision)
            if isinstance(cached, str):
                self.path = Path(cached).parent
                files = filter(Path.is_file, self.path.rglob("*"))
                self.names = sorted(file.relative_to(self.path).as_posix() for file in files)
                return
        raise self._refusal(failure) from failure

    def _download(self, name: str, revision: str | None) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self._name, name, revision=revision, cache_dir=self._cache_dir))
        except Exception as error:
            if is_local_fault(error):
                raise
            raise self._refusal(error) from error

    def _refusal(self, error: Exception) -> GptmapError:
        return refusal(error, self._name, self._revision)
