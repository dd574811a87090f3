"""What the errors of the Hub's client mean. They are told by name, since its releases keep them in other modules."""

from __future__ import annotations

from gptmap.errors import GptmapError

REFUSING_STATUSES = (401, 403, 404)
LOG_IN = "log in with a token that has access (hf auth login, or HF_TOKEN)"


def refusal(error: Exception, name: str, revision: str | None) -> GptmapError:
    if _is_a(error, "GatedRepoError"):
        return GptmapError(f"{name} is gated on the Hub.\nAccept its terms on its page there, and {LOG_IN}.")
    if _is_a(error, "RevisionNotFoundError"):
        return GptmapError(f"{name} has no revision {revision} on the Hub.")
    if _is_a(error, "SafetensorsParsingError"):
        return GptmapError(f"{name} on the Hub has a corrupt safetensors file.\n{_reason(error)}")
    if is_outage(error):
        return GptmapError(
            f"{name} is no local path, gptmap cannot reach the Hub, and the cache does not have all of it.\n"
            f"{_reason(error)}"
        )
    return GptmapError(
        f"{name} is no local path, and on the Hub it was not found or is private.\nCheck its spelling, or {LOG_IN}."
    )


def is_outage(error: Exception) -> bool:
    """Whether the Hub is down, failing or silent, and so has said nothing about this model."""
    statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in (error, error.__cause__))
    return not is_wrong_request(error) and not any(status in REFUSING_STATUSES for status in statuses)


def is_wrong_request(error: Exception) -> bool:
    """Whether the id or the revision cannot be, so that nothing in the cache may stand in."""
    return _is_a(error, "RevisionNotFoundError") or _is_a(error, "HFValidationError")


def is_local_fault(error: Exception) -> bool:
    """Such as a full disk under the cache."""
    return isinstance(error, OSError) and bool(error.errno) and not isinstance(error, (ConnectionError, TimeoutError))


def _is_a(error: Exception, class_name: str) -> bool:
    return any(kind.__name__ == class_name for cause in (error, error.__cause__) for kind in type(cause).__mro__)


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:200] or type(error).__name__
