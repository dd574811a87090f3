"""Finding a model's folder on disk or on the Hub, and fetching its files."""

from __future__ import annotations

import os
import re
import time
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any, Callable, Collection, Iterator, NamedTuple, Protocol, TypeVar, cast

from gptmap.errors import GptmapError, option
from gptmap.formats.safetensors import read_header
from gptmap.formats.stored import ArraySpec
from gptmap.formats.tokenizer_files import GENERATION, TOKENIZER_FILES, is_tokenizer_file
from gptmap.kinds import PathLike

USUAL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

BUSY_STATUSES = (408, 429)  # any other status from 400 to 499 is the Hub's answer about the model
RETRY_SECONDS = (1, 3)
DEFAULT_TIMEOUT_SECONDS = 10
LOG_IN = "log in with a token that has access (hf auth login, or HF_TOKEN)"

CONFIGS = ("config.json", "adapter_config.json")
# The first of these that a model has is fetched by the revision's name, which the cache then remembers.
FIRST_FILES = (*CONFIGS, "tokenizer_config.json", "tokenizer.json", "vocab.json", ".gitattributes")

_outages: ContextVar[list[Exception] | None] = ContextVar("outages", default=None)

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)

Function = TypeVar("Function", bound=Callable[..., Any])


class TransientHubError(GptmapError):
    """A failure of the Hub that is worth retrying, such as a server error."""


def refusal(error: Exception, name: str, revision: str | None) -> GptmapError:
    """Turn an error of the Hub's client into a GptmapError that says what to do."""
    if _is_a(error, "GatedRepoError"):
        return GptmapError(f"{name} is gated on the Hub.\nAccept its terms on its page there, and {LOG_IN}.")
    if _is_a(error, "RevisionNotFoundError"):
        return GptmapError(f"{name} has no revision {revision} on the Hub.")
    if _is_a(error, "RepositoryNotFoundError") or _is_a(error, "HFValidationError"):
        return GptmapError(
            f"{name} is no local path, and on the Hub it was not found or is private.\nCheck its spelling, or {LOG_IN}."
        )
    if is_outage(error):
        kind = GptmapError if _is_offline() or _is_timeout(error) else TransientHubError
        return kind(
            f"{name} is no local path, gptmap cannot reach the Hub, and the cache does not have all of it.\n"
            f"{_reason(error)}"
        )
    advice = "" if _server_message(error) else f" Check its spelling, or {LOG_IN}."
    return GptmapError(f"{name} is no local path, and the Hub refuses it.\n{_reason(error)}{advice}")


def is_outage(error: Exception) -> bool:
    """Whether an error means that the Hub is down or unreachable. An unknown or private model does not count."""
    status = _status(error)
    is_answer = status is not None and 400 <= status < 500 and status not in BUSY_STATUSES
    return not is_wrong_request(error) and not is_answer


def is_wrong_request(error: Exception) -> bool:
    """Whether an error means that the model id or the revision is invalid. The cache must not be used then."""
    return _is_a(error, "RevisionNotFoundError") or _is_a(error, "HFValidationError")


def is_local_fault(error: Exception) -> bool:
    """Whether an error comes from this machine and not from the Hub, as a full disk does."""
    return isinstance(error, OSError) and bool(error.errno) and not isinstance(error, (ConnectionError, TimeoutError))


def _is_a(error: Exception, class_name: str) -> bool:
    return any(kind.__name__ == class_name for cause in (error, error.__cause__) for kind in type(cause).__mro__)


def _is_timeout(error: Exception) -> bool:
    return any(_is_a(error, name) for name in ("Timeout", "TimeoutError", "TimeoutException"))


def _is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _status(error: Exception) -> int | None:
    statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in (error, error.__cause__))
    return next(filter(None, statuses), None)


def _server_message(error: Exception) -> str | None:
    return getattr(error, "server_message", None) or getattr(error.__cause__, "server_message", None)


def _reason(error: Exception) -> str:
    status = _status(error)
    stated = _server_message(error) or (f"It answered with status {status}." if status else error)
    return str(stated).strip().partition("\n")[0][:300] or type(error).__name__


def _timeout() -> float:
    """Return the Hub client's timeout in seconds, or a default for releases before 0.19, which have none."""
    from huggingface_hub import constants

    return getattr(constants, "HF_HUB_ETAG_TIMEOUT", DEFAULT_TIMEOUT_SECONDS)


def retrying(function: Function) -> Function:
    """Decorate a function so that it is called up to twice more after a transient failure of the Hub."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        waits = list(RETRY_SECONDS)
        while True:
            try:
                return function(*arguments, **options)
            except TransientHubError as error:
                if not waits:
                    raise GptmapError(*error.args) from error.__cause__  # so that no caller tries again
            time.sleep(waits.pop(0))
            (_outages.get() or []).clear()

    return cast(Function, call)


@contextmanager
def waiting_once() -> Iterator[None]:
    """Return a context in which, after one timeout of the Hub, all further models are taken from the cache."""
    outer = _outages.get()
    token = _outages.set([] if outer is None else outer)
    try:
        yield
    finally:
        _outages.reset(token)


class Repository:
    """A model on the Hub, pinned to one commit. Its small files are fetched at once, and its weights on demand."""

    path: Path
    names: Collection[str]

    def __init__(self, name: str, revision: str | None = None, cache_dir: str | None = None) -> None:
        self._name = name
        self._revision = revision
        self._cache_dir = cache_dir
        self._failure: Exception | None = None
        self._unlisted: dict[str, bool] | None = None  # what asking for single files has shown, if there is no list
        first_file = self._find_first_file()
        if isinstance(first_file, Exception):
            self._open_cached(first_file)
        else:
            self._open_commit(first_file)

    def __str__(self) -> str:
        return self._name

    @property
    def is_reached(self) -> bool:
        return self._failure is None

    def check_reached(self) -> None:
        if self._failure:
            raise self._refusal(self._failure) from self._failure

    def has(self, name: str) -> bool:
        if self._unlisted is None:
            return name in self.names
        if name not in self._unlisted:
            with self._refusing():
                self._unlisted[name] = self._exists(name, self.path.name)
        return self._unlisted[name]

    def fetch(self, name: str) -> Path:
        if (self.path / name).exists():
            return self.path / name
        self.check_reached()
        if not self.has(name):
            raise GptmapError(f"{self._name} on the Hub has no {name}.")
        return self._download(name, self.path.name)

    def header(self, name: str) -> list[ArraySpec]:
        """Return the names, shapes and dtypes in a safetensors file on the Hub, without downloading the file."""
        self.check_reached()
        return read_header(partial(self._read_range, name), f"{self._name}/{name}")

    def _read_range(self, name: str, start: int, length: int) -> bytes:
        with self._refusing():
            return self._request("GET", name, self.path.name, Range=f"bytes={start}-{start + length - 1}")

    def _exists(self, name: str, revision: str | None) -> bool:
        try:
            self._request("HEAD", name, revision)
        except Exception as error:
            if _is_a(error, "EntryNotFoundError"):
                return False
            raise
        return True

    def _request(self, method: str, name: str, revision: str | None, **headers: str) -> bytes:
        """Send one HTTP request for a file. The client's own functions are avoided, since some retry for a minute."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(self._name, name, revision=revision)
        if _is_offline():  # the session of older releases does not look
            raise ConnectionError("HF_HUB_OFFLINE is set.")
        response = get_session().request(method, url, headers={**build_hf_headers(), **headers}, timeout=_timeout())
        hf_raise_for_status(response)
        return bytes(response.content)

    def _find_first_file(self) -> str | Exception:
        """Ask the Hub whether the model exists. Return the name of a small file in it, or the Hub's error.

        A download cannot serve as this check, because it silently uses the cache when the Hub is down.
        """
        outages = _outages.get()
        if outages:
            return outages[0]
        try:
            first_file = next((name for name in FIRST_FILES if self._exists(name, self._revision)), None)
        except Exception as error:  # the client's errors have no common base, and change with its HTTP library
            if outages is not None and is_outage(error):
                outages.append(error)
            return error
        if first_file is None:
            raise GptmapError(f"{self._name} on the Hub has no config.json.")
        return first_file

    def _open_commit(self, first_file: str) -> None:
        from huggingface_hub import HfApi

        self.path = self._download(first_file, self._revision).parent
        try:
            info = HfApi().model_info(self._name, revision=self.path.name, timeout=_timeout())
            self.names = sorted(file.rfilename for file in info.siblings or ())
        except Exception:  # the API has a rate limit of its own, and the files may be served all the same
            self._unlisted = {first_file: True}
            self.names = sorted(filter(self.has, (*CONFIGS, GENERATION, *TOKENIZER_FILES, *USUAL_WEIGHTS)))
        for name in self.names:
            if name in CONFIGS or is_tokenizer_file(name):
                self.fetch(name)

    def _open_cached(self, failure: Exception) -> None:
        from huggingface_hub import try_to_load_from_cache

        self._failure = failure
        for name in () if is_wrong_request(failure) else FIRST_FILES:
            cached = try_to_load_from_cache(self._name, name, cache_dir=self._cache_dir, revision=self._revision)
            if isinstance(cached, str):
                self.path = Path(cached).parent
                files = filter(Path.is_file, self.path.rglob("*"))
                self.names = sorted(file.relative_to(self.path).as_posix() for file in files)
                return
        raise self._refusal(failure) from failure

    def _download(self, name: str, revision: str | None) -> Path:
        from huggingface_hub import hf_hub_download

        with self._refusing():
            return Path(hf_hub_download(self._name, name, revision=revision, cache_dir=self._cache_dir))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_local_fault(error):
                raise
            raise self._refusal(error) from error

    def _refusal(self, error: Exception) -> GptmapError:
        return refusal(error, self._name, self._revision)


class Folder(Protocol):
    """A model's folder, which may be local or on the Hub."""

    @property
    def path(self) -> Path:
        """The local folder that holds the files once they are fetched."""

    @property
    def names(self) -> Collection[str]: ...

    @property
    def is_reached(self) -> bool:
        """Whether the Hub answered. If it did not, only cached files are known, and others may exist."""

    def check_reached(self) -> None:
        """Raise the Hub's error if it did not answer. Call this before reporting that a file is missing."""

    def has(self, name: str) -> bool: ...

    def fetch(self, name: str) -> Path: ...


@dataclass(frozen=True)
class LocalFolder:
    path: Path
    is_reached = True

    @cached_property
    def names(self) -> Collection[str]:
        return sorted(name for name in os.listdir(self.path) if not name.startswith("."))

    def check_reached(self) -> None:
        pass

    def has(self, name: str) -> bool:
        """Whether the folder has this file. A broken link counts, so that it is reported and not skipped."""
        return os.path.lexists(self.path / name)

    def fetch(self, name: str) -> Path:
        return self.path / name

    def __str__(self) -> str:
        return str(self.path)


class Location(NamedTuple):
    """A model's folder, and one file in it if the user named a file."""

    folder: Folder
    file: str | None = None  # if the user named one


def local_path(source: PathLike) -> Path | None:
    """Return the source as a path if it exists, or None if it looks like a Hub id. Refuse anything else."""
    if not isinstance(source, (str, os.PathLike)):
        raise GptmapError(f"A path or a Hub id is needed, not a {type(source).__name__}.")
    path = Path(os.path.expanduser(source))
    if os.fspath(source) and path.exists():
        return path
    if isinstance(source, str) and HUB_ID.fullmatch(source):
        return None
    raise GptmapError(f"{os.fspath(source) or 'An empty path'} does not exist.")


def locate(source: PathLike, revision: str | None = None, cache_dir: str | None = None) -> Location:
    path = local_path(source)
    if path is None:
        return Location(Repository(str(source), revision, cache_dir))
    check_no_revision(revision)
    return Location(LocalFolder(path)) if path.is_dir() else Location(LocalFolder(path.parent), path.name)


def check_no_revision(revision: str | None) -> None:
    if revision:
        raise GptmapError(f"{option('revision')} applies to a Hub id, and the source is local.")
