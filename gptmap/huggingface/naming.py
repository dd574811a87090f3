"""Finding a family's own names at the end of whatever a training run made of them."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import takewhile
from typing import Iterable, NamedTuple, Sequence

from gptmap.errors import GptmapError, warn
from gptmap.kinds import Globs
from gptmap.model.architecture import Architecture
from gptmap.report import LAYER_NUMBER
from gptmap.spelling import option

WRAPPERS = ("model", "state_dict", "model_state_dict", "module")
# What torch.compile, FSDP and activation checkpointing put into the names of the modules that they wrap.
INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
LEADING_WRAPPER = re.compile(rf"({'|'.join(WRAPPERS)})\.")


def cleaned(name: str) -> str:
    return INNER_WRAPPERS.sub("", name)


def peeled(name: str) -> list[str]:
    """The name, and what is left of it as each of the usual wrappers comes off."""
    names = [cleaned(name)]
    while match := LEADING_WRAPPER.match(names[-1]):
        names.append(names[-1][match.end() :])
    return names


def common_prefix(names: Sequence[str]) -> str:
    """Of whole parts, each with its dot.

    >>> common_prefix(["run.student.body", "run.student_ema.body"])
    'run.'
    """
    parts_in_step = zip(*(name.split(".")[:-1] for name in names))
    shared = takewhile(lambda parts: len(set(parts)) == 1, parts_in_step)
    return "".join(f"{parts[0]}." for parts in shared)


def shortenings(name: str, prefix: str) -> list[str]:
    """The name, and what is left of it as each part comes off that it shares with the prefix.

    >>> shortenings("run.student.head.weight", "run.student.body.")
    ['run.student.head.weight', 'student.head.weight', 'head.weight']
    """
    shared_parts = common_prefix([name, prefix]).count(".")
    return [name.split(".", count)[-1] for count in range(shared_parts + 1)]


class Split(NamedTuple):
    prefix: str  # whatever stands before the family's own name
    name: str


class Names:
    """The tensors that one family may have, at any layer."""

    def __init__(self, architecture: Architecture) -> None:
        conventions = architecture.conventions
        weights = (name for weight in architecture.table.sample_weights() for name in weight.hf)
        templates = [LAYER_NUMBER.sub(r"\1{n}.", name) for name in weights]
        templates += [conventions.head, *conventions.aliases, *conventions.copies, *conventions.buffers]
        self._known = re.compile(rf"(?<![^.])({_any_of(templates)})\Z")
        self._buffers = re.compile(_any_of(conventions.buffers))
        self._aliases = conventions.aliases
        self._meaningless = {*WRAPPERS, *conventions.prefix.split(".")}

    def split(self, name: str) -> Split | None:
        """None if it does not end in one of the family's names."""
        name = cleaned(name)
        match = self._known.search(name)
        return Split(name[: match.start()], self._aliases.get(match[1], match[1])) if match else None

    def owner(self, prefix: str) -> tuple[str, ...]:
        """The same for all prefixes of one model, such as its body's and its head's."""
        return tuple(part for part in prefix.split(".") if part and part not in self._meaningless)

    def telling_part(self, prefix: str) -> str:
        """The prefix up to its last part that tells one model from another."""
        parts = prefix.split(".")
        while parts and not self.owner(parts[-1]):
            parts.pop()
        return ".".join(parts)

    def is_buffer(self, name: str) -> bool:
        return bool(self._buffers.fullmatch(name))


@lru_cache(maxsize=None)
def names_of(architecture: Architecture) -> Names:
    return Names(architecture)


def _any_of(templates: Iterable[str]) -> str:
    return "|".join(re.escape(template).replace(r"\{n\}", "[0-9]{1,18}") for template in dict.fromkeys(templates))


def _as_tuple(globs: object) -> tuple[str, ...]:
    given = tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else (globs,)
    if not all(isinstance(glob, str) for glob in given):
        raise GptmapError(f"{option('ignore')} takes globs as text, such as 'v_head.*'.")
    return given


class Ignoring:
    """The user's globs, and which of them have matched."""

    def __init__(self, globs: Globs | None) -> None:
        self.globs = _as_tuple(globs or ())
        self._unused = list(self.globs)

    def matches(self, *spellings: str) -> bool:
        matching = [glob for glob in self.globs if any(fnmatchcase(name, glob) for name in spellings)]
        self._unused = [glob for glob in self._unused if glob not in matching]
        return bool(matching)

    def warn_of_unused(self) -> None:
        for glob in self._unused:
            warn(f"{option('ignore', glob)} matches no tensor.")
