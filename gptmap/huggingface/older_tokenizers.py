"""Loading newer tokenizer files with the old releases of `transformers` and `tokenizers` that IPU hosts have.

Older releases ignore some settings without saying so. Each such setting is rewritten in the older form, or refused.
"""

from __future__ import annotations

from typing import Any, Iterator

from gptmap.errors import GptmapError
from gptmap.formats.tokenizer_files import FAST, SETTINGS
from gptmap.formats.tokenizer_json import Documents
from gptmap.version import installed_release

TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def too_old(job: str, package: str, release: str) -> GptmapError:
    return GptmapError(f"{job} needs {package} {release} or later.\nUpgrade it, or do this on another machine.")


def is_from_a_later_release(documents: Documents) -> bool:
    """Whether a tokenizer was saved by transformers 5, while transformers 4 is installed and could load it wrongly."""
    is_from_5 = FAST in documents and "backend" in documents.get(SETTINGS, {})
    return is_from_5 and installed_release("transformers") < (5,)


def adapt(documents: Documents) -> list[str]:
    """Rewrite the contents of a tokenizer's JSON files in place, so that the installed libraries can load them.

    Return the special tokens that those libraries would encode wrongly.
    """
    if installed_release("transformers") < (5,) and SETTINGS in documents:
        _adapt_settings(documents[SETTINGS])
    if FAST not in documents:
        return []
    description = documents[FAST]
    release = installed_release("tokenizers")
    if release < (0, 20):
        _join_merges(description["model"])
    if release >= (0, 19):
        return []
    if description["model"].get("ignore_merges"):
        raise too_old("A tokenizer with ignore_merges", "tokenizers", "0.19")
    return _adapt_metaspace(description)


def add_missing_tokens(tokenizer: Any, documents: Documents) -> None:
    """Add the tokens that are listed only in tokenizer_config.json, which transformers before 4.34 ignores."""
    from tokenizers import AddedToken

    known = tokenizer.get_vocab()
    listed = documents.get(SETTINGS, {}).get("added_tokens_decoder", {})
    for _, token in sorted(listed.items(), key=lambda entry: int(entry[0])):
        if token["content"] not in known:
            flags = {flag: token[flag] for flag in TOKEN_FLAGS if flag in token}
            tokenizer.add_tokens([AddedToken(token["content"], **flags)], special_tokens=token.get("special", False))


def _adapt_settings(settings: dict[str, Any]) -> None:
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("split_special_tokens") and installed_release("transformers") < (4, 42):
        raise too_old("A tokenizer with split_special_tokens", "transformers", "4.42")


def _join_merges(model: dict[str, Any]) -> None:
    pairs = [merge for merge in model.get("merges", ()) if not isinstance(merge, str)]
    if any(" " in token for pair in pairs for token in pair):
        raise too_old("A tokenizer whose merges have spaces", "tokenizers", "0.20")
    if pairs:
        model["merges"] = [" ".join(pair) for pair in pairs]


def _adapt_metaspace(description: dict[str, Any]) -> list[str]:
    """Rewrite a tokenizer's Metaspace steps for releases of tokenizers before 0.19.

    Return the special tokens after which those releases would still split the text wrongly.
    """
    for step in _metaspaces(description.get("decoder")):
        step.setdefault("add_prefix_space", step.get("prepend_scheme") != "never")
    marks_only_the_start = False
    for step in _metaspaces(description.get("pre_tokenizer")):
        step.setdefault("add_prefix_space", step.get("prepend_scheme") != "never")
        marks_only_the_start |= step.get("prepend_scheme") == "first"
        if step.get("split", True):
            continue
        if step is not description["pre_tokenizer"]:
            raise too_old("A tokenizer whose Metaspace does not split", "tokenizers", "0.19")
        earlier = [description["normalizer"]] if description.get("normalizer") else []
        description["normalizer"] = {"type": "Sequence", "normalizers": earlier + _as_normalizers(step)}
        description["pre_tokenizer"] = None
    # The older spelling also marks the text that follows each added token.
    return [token["content"] for token in description.get("added_tokens", ())] if marks_only_the_start else []


def _metaspaces(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Metaspace":
        yield step
    elif step:
        for inner in step.get("pretokenizers") or step.get("decoders") or ():
            yield from _metaspaces(inner)


def _as_normalizers(metaspace: dict[str, Any]) -> list[dict[str, Any]]:
    """Return normalizers that imitate a Metaspace step, by marking each space and the start of the text."""
    from tokenizers import normalizers

    mark = metaspace["replacement"]
    steps = [{"type": "Replace", "pattern": {"String": " "}, "content": mark}]
    if metaspace["add_prefix_space"]:
        if not hasattr(normalizers, "Prepend"):
            raise too_old("A tokenizer whose Metaspace does not split", "tokenizers", "0.13.3")
        steps.append({"type": "Prepend", "prepend": mark})
        steps.append({"type": "Replace", "pattern": {"Regex": rf"\A{mark}{mark}"}, "content": mark})
    return steps
