"""Matching an adapter's target modules and its rank and alpha patterns to module names, by PEFT's rules."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Collection, Mapping

from gptmap.errors import GptmapError

PATTERN_KEYS = ("rank_pattern", "alpha_pattern")


def _endings(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[first:]) for first in range(len(parts))]


class ModuleSettings:
    """Finds out whether an adapter targets a module, and which rank and alpha it gives to that module.

    Patterns that are plain name endings are looked up in a dict. That stays fast when the adapter lists a pattern for
    every module.
    """

    def __init__(self, settings: Mapping[str, Any], modules: Collection[str], where: str) -> None:
        self._settings = settings
        self._where = where
        self._names = lru_cache(maxsize=None)(self._listed_names)
        endings = {ending for module in modules for ending in _endings(module)}
        self._places: dict[str, dict[str, int]] = {}
        self._expressions: dict[str, dict[str, re.Pattern[str]]] = {}
        for key in PATTERN_KEYS:
            patterns = settings.get(key) or {}
            if not isinstance(patterns, dict):
                raise GptmapError(f"{key} of the adapter {where} must map module names to numbers.")
            self._places[key] = {pattern: place for place, pattern in enumerate(patterns)}
            others = (pattern for pattern in patterns if pattern not in endings)
            self._expressions[key] = {pattern: self._compiled(key, rf"(.*\.)?({pattern})$") for pattern in others}

    def look_up(self, key: str, module: str, default: object) -> object:
        """Return a module's value from the adapter's `rank_pattern` or `alpha_pattern`, or else the default."""
        places = self._places[key]
        matching = [ending for ending in _endings(module) if ending in places]
        matching += [pattern for pattern, expression in self._expressions[key].items() if expression.match(module)]
        return self._settings[key][min(matching, key=places.__getitem__)] if matching else default

    def is_targeted(self, module: str) -> bool:
        targets = self._settings.get("target_modules")
        if self._selects("exclude_modules", module):
            return False
        if targets in (None, "all-linear") or module in self._names("target_modules"):
            return True
        return self._selects("target_modules", module) and (isinstance(targets, str) or self._is_in_layers(module))

    def _selects(self, key: str, module: str) -> bool:
        choice = self._settings.get(key)
        if isinstance(choice, str):
            return bool(self._compiled(key, choice).fullmatch(module))
        return not self._names(key).isdisjoint(_endings(module))

    def _listed_names(self, key: str) -> frozenset[str]:
        choice = self._settings.get(key)
        return frozenset(map(str, choice)) if isinstance(choice, (list, set, tuple)) else frozenset()

    def _is_in_layers(self, module: str) -> bool:
        layers = self._settings.get("layers_to_transform")
        stacks = self._settings.get("layers_pattern")
        if layers is None or layers == []:
            return True
        for stack in stacks if isinstance(stacks, list) and stacks else [stacks or r"\.[^.]*"]:
            start = r"(?:^|.*?\.)" if stacks else ".*?"
            match = self._compiled("layers_pattern", rf"{start}{stack}\.(?P<layer>\d+)\.").match(module)
            if match:
                return int(match["layer"]) in (layers if isinstance(layers, list) else [layers])
        return False

    def _compiled(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise GptmapError(f"{key} of the adapter {self._where} has a wrong pattern: {error}.") from error
