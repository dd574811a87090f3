"""A model on the Hub. The Hub is asked once; if it gives no answer, the cache stands in."""

from __future__ import annotations

from pathlib import Path
from typing import Collection

from gptmap.errors import GptmapError
from gptmap.formats.safetensors import spec_of
from gptmap.formats.stored import ArraySpec
from gptmap.huggingface.companions import is_companion

# A model has one of these. The first that it has is fetched by the revision's name, which the cache then remembers.
DESCRIBING_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json", "vocab.json")
REFUSING_STATUSES = (401, 403, 404)


class Repository:
    """Held at one commit. Its small files are fetched at once, and any other when it is asked for."""

    path: Path
    names: Collection[str]

    def __init__(self, name: str, revision: str | None = None, cache_dir: str | None = None) -> None:
        from huggingface_hub import HfApi, constants

        self._name, self._revision, self._cache_dir = name, revision, cache_dir
        self._failure: Exception | None = None
        try:
            info = HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # the client's errors have no common base, and change with its HTTP library
            self._failure = error
            self.path = self._cached_folder(error)
            self.names = sorted(entry.name for entry in self.path.iterdir() if entry.exists())
            return
        self.names = sorted(file.rfilename for file in info.siblings or ())
        describing = [file for file in DESCRIBING_FILES if file in self.names]
        if not describing:
            raise GptmapError(f"{name} on the Hub has no config.json.")
        self.path = self._download(describing[0], revision).parent.with_name(str(info.sha))
        for file in [*describing, *filter(is_companion, self.names)]:
            self.fetch(file)

    def __str__(self) -> str:
        return self._name

    def fetch(self, name: str) -> Path:
        if (self.path / name).exists():
            return self.path / name
        self.check_reached()
        if name not in self.names:
            raise GptmapError(f"{self._name} on the Hub has no {name}.")
        return self._download(name, self.path.name)

    def check_reached(self) -> None:
        """Refuse, if the cache stands in for the Hub: it may simply lack what is not found."""
        if self._failure:
            raise self._refusal(self._failure) from self._failure

    def header(self, name: str) -> list[ArraySpec]:
        """The tensors of a safetensors file, which is not fetched."""
        from huggingface_hub import parse_safetensors_file_metadata

        self.check_reached()
        try:
            tensors = parse_safetensors_file_metadata(self._name, name, revision=self.path.name).tensors
        except Exception as error:
            raise self._refusal(error) from error
        return [spec_of(key, tensor.shape, tensor.dtype) for key, tensor in tensors.items()]

    def _download(self, name: str, revision: str | None) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self._name, name, revision=revision, cache_dir=self._cache_dir))
        except Exception as error:
            if isinstance(error, OSError) and error.errno and not isinstance(error, (ConnectionError, TimeoutError)):
                raise  # the cache's own disk
            raise self._refusal(error) from error

    def _cached_folder(self, failure: Exception) -> Path:
        from huggingface_hub import try_to_load_from_cache

        if "RevisionNotFoundError" not in _kinds(failure) and "HFValidationError" not in _kinds(failure):
            for name in DESCRIBING_FILES:
                cached = try_to_load_from_cache(self._name, name, cache_dir=self._cache_dir, revision=self._revision)
                if isinstance(cached, str):
                    return Path(cached).parent
        raise self._refusal(failure) from failure

    def _refusal(self, error: Exception) -> GptmapError:
        name, kinds = self._name, _kinds(error)
        log_in = "log in with a token that has access (hf auth login, or HF_TOKEN)"
        if "GatedRepoError" in kinds:
            return GptmapError(f"{name} is gated on the Hub.\nAccept its terms on its page there, and {log_in}.")
        if "RevisionNotFoundError" in kinds:
            return GptmapError(f"{name} has no revision {self._revision} on the Hub.")
        status = getattr(getattr(error, "response", None), "status_code", None)
        if kinds & {"RepositoryNotFoundError", "HFValidationError"} or status in REFUSING_STATUSES:
            return GptmapError(
                f"{name} is no local path, and on the Hub it was not found or is private.\n"
                f"Check its spelling, or {log_in}."
            )
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        return GptmapError(f"gptmap cannot reach the Hub for {name}, and the cache does not have all of it.\n{reason}")


def _kinds(error: BaseException) -> set[str]:
    """By name, since the client's releases keep these classes in different modules."""
    return {kind.__name__ for cause in (error, error.__cause__) for kind in type(cause).__mro__}
