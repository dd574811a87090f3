"""Limiting the size of a YAML document before it is loaded, because aliases let a small file expand without bound."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from typing import Iterator

import yaml

from gptmap import limits
from gptmap.errors import GptmapError

REASON_CHARACTERS = 400


@dataclass
class _Collection:
    anchor: str | None
    values_before: int
    depth: int = 1


@contextmanager
def yaml_errors(where: str) -> Iterator[None]:
    try:
        yield
    except GptmapError:
        raise
    except Exception as error:  # besides its own errors, PyYAML lets out whatever converting a value raises
        reason = str(error) if isinstance(error, yaml.YAMLError) else f"a value is unreadable ({error!r})."
        raise GptmapError(f"{where} is not valid YAML: {reason[:REASON_CHARACTERS]}") from error


def check_yaml(content: bytes | str, where: str, most_values: int = limits.YAML_VALUES) -> None:
    """Refuse a document that is too large or too deep once its aliases are expanded."""
    values = 0
    unfinished: list[_Collection] = []
    anchored: dict[str | None, tuple[int, int]] = {}  # the number of values under each anchor, and their depth
    with yaml_errors(where):
        for event in yaml.parse(content, yaml.SafeLoader):
            count = 0
            depth = 0
            if isinstance(event, yaml.ScalarEvent):
                limits.enforce(f"The length of a value in {where}", len(event.value), limits.YAML_CHARACTERS)
                count = 1 + len(event.value) // limits.CHARACTERS_PER_VALUE
                anchored[event.anchor] = count, 0
            elif isinstance(event, yaml.CollectionStartEvent):
                unfinished.append(_Collection(event.anchor, values))
                count = 1
            elif isinstance(event, yaml.CollectionEndEvent):
                finished = unfinished.pop()
                depth = finished.depth
                anchored[finished.anchor] = values - finished.values_before, depth
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchored:
                    raise yaml.YAMLError(f"the alias *{event.anchor} is undefined, or is inside its own anchor.")
                count, depth = anchored[event.anchor]
            values += count
            if unfinished:
                unfinished[-1].depth = max(unfinished[-1].depth, depth + 1)
            limits.enforce(f"The number of values in {where}, with its aliases expanded,", values, most_values)
            limits.enforce(f"The depth of nesting in {where}", len(unfinished) + depth, limits.NESTING)
