"""Opening the two sides of a `diff`, which share one set of options."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Union, cast

from gptmap.errors import GptmapError
from gptmap.huggingface.configs import FoundConfig, read_config
from gptmap.huggingface.folders import check_no_revision, local_path
from gptmap.huggingface.naming import Ignoring
from gptmap.huggingface.regularising import Source
from gptmap.huggingface.selecting import PrefixError
from gptmap.huggingface.source import NoConfigError, Reading, open_source
from gptmap.ipu.checkpoint_reader import NoShapesError
from gptmap.ipu.session import Session
from gptmap.kinds import TorchLike
from gptmap.model.config import ModelConfig
from gptmap.model.retargeting import without_score_bias
from gptmap.workflows.comparing import Difference, Side, difference_of, has_head, side_of_model, side_of_source
from gptmap.workflows.popxl_sources import Hints, PopxlLike, PopxlSource, has_manifest, is_popxl, open_popxl

Input = Union[TorchLike, Session]
Opened = Union[Source, PopxlSource]


def compared(
    a: Input, b: Input, hints: Hints, reading: Reading, tolerance: float | None, jobs: int | None
) -> Difference:
    first, second = _Opener(a, b, hints, reading).both()
    architecture, other = _config(first).architecture, _config(second).architecture
    if other is not architecture:
        raise GptmapError(f"One side is a {architecture.title}, and the other a {other.title}.")
    sides = _side(first, second), _side(second, first)
    is_prefixed = any(map(has_head, sides))
    names = {name: architecture.saved_name(name, is_prefixed) for side in sides for name in side.tensors}
    difference = difference_of(*sides, names, tolerance, jobs)
    for opened in (first, second):
        (opened.origin if isinstance(opened, Source) else opened.state.origin).check_unchanged()
    return difference


def _config(opened: Opened) -> ModelConfig:
    return opened.config if isinstance(opened, Source) else opened.known_config()


def _side(opened: Opened, other: Opened) -> Side:
    if isinstance(opened, Source):
        return side_of_source(opened)
    opened.check_possible()
    model, sharding = opened.read()
    model.run_checks()
    # Hugging Face's classifier has the score bias folded in, and another checkpoint has it as it is.
    is_against_export = isinstance(other, Source) and bool(other.config.classes)
    if is_against_export:
        model = without_score_bias(model, "float32")
    return side_of_model(model, sharding.dtype, with_score_bias=not is_against_export)


class _Opener:
    def __init__(self, a: Input, b: Input, hints: Hints, reading: Reading) -> None:
        self._inputs, self._hints = (a, b), hints
        self._reading = replace(reading, ignoring=Ignoring(reading.choice.ignore))
        self._hf_sides = [index for index, side in enumerate(self._inputs) if not is_popxl(side)]
        self._hub_sides = [index for index in self._hf_sides if _is_on_hub(self._inputs[index])]
        self._prefix_errors: list[PrefixError] = []

    def both(self) -> tuple[Opened, Opened]:
        if not self._hf_sides:
            self._reading.choice.refuse_for_popxl()
        if not self._hub_sides:
            check_no_revision(self._reading.revision)
        given = None if self._hints.config is None else read_config(self._hints.config)
        try:
            first = self._open(0, given)
            second = self._open(1, given or _lent_config(first))
        except (NoConfigError, NoShapesError):
            second = self._open(1, given)
            first = self._open(0, given or _lent_config(second))
        if isinstance(first, PopxlSource) and first.config is None:
            first = self._open(0, _lent_config(second))
        if self._hf_sides and len(self._prefix_errors) >= len(self._hf_sides):
            raise self._prefix_errors[0]
        assert self._reading.ignoring
        self._reading.ignoring.warn_of_unused()
        return first, second

    def _open(self, index: int, fallback: FoundConfig | None) -> Opened:
        source = self._inputs[index]
        if index not in self._hf_sides:
            hints = replace(self._hints, config=None, fallback_config=fallback)
            if has_manifest(source):  # the options are for the side that needs them
                hints = Hints(graph=hints.graph)
            return open_popxl(cast(PopxlLike, source), hints)
        reading = replace(self._reading, fallback_config=fallback)
        if index != self._hf_sides[-1]:
            reading = replace(reading, choice=replace(reading.choice, adapter=None))
        if [index] != self._hub_sides[-1:]:
            reading = replace(reading, revision=None)
        try:
            return open_source(cast(TorchLike, source), reading)
        except PrefixError as error:
            self._prefix_errors.append(error)
            return open_source(cast(TorchLike, source), replace(reading, choice=replace(reading.choice, prefix=None)))


def _is_on_hub(source: Input) -> bool:
    return isinstance(source, (str, os.PathLike)) and local_path(source) is None


def _lent_config(opened: Opened) -> FoundConfig | None:
    companions = opened.companions if isinstance(opened, Source) else opened.state.companions
    return FoundConfig(opened.config, companions) if opened.config else None
