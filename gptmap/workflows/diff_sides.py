"""Opening the two sides of a `diff`, which share one set of options."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Union, cast

from gptmap.errors import GptmapError
from gptmap.huggingface.configs import FoundConfig, read_config
from gptmap.huggingface.folders import check_no_revision, local_path
from gptmap.huggingface.naming import Ignoring
from gptmap.huggingface.opening import NoConfigError
from gptmap.huggingface.regularising import Source
from gptmap.huggingface.scoping import PrefixError
from gptmap.huggingface.source import Reading, open_source
from gptmap.ipu.checkpoint_reader import NoShapesError
from gptmap.ipu.session import Session
from gptmap.kinds import TorchLike
from gptmap.model.config import ModelConfig
from gptmap.model.retargeting import without_score_bias
from gptmap.workflows.comparing import Difference, Side, difference_of, saved_names, side_of_model, side_of_source
from gptmap.workflows.identifying import Hints
from gptmap.workflows.popxl_sources import (
    PopxlLike,
    PopxlSource,
    has_headerless_files,
    has_manifest,
    is_popxl,
    open_popxl,
)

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
    difference = difference_of(*sides, saved_names(architecture, *sides), tolerance, jobs)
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
    """Gives each option to the side that it is meant for."""

    def __init__(self, a: Input, b: Input, hints: Hints, reading: Reading) -> None:
        self._inputs, self._hints = (a, b), hints
        self._ignoring = Ignoring(reading.choice.ignore)
        self._reading = replace(reading, ignoring=self._ignoring)
        self._hf_sides = [index for index, side in enumerate(self._inputs) if not is_popxl(side)]
        self._hub_sides = [index for index in self._hf_sides if _is_on_hub(self._inputs[index])]
        self._prefix_errors: dict[int, PrefixError] = {}
        self._refuse_unused_options()
        self._given = None if hints.config is None else read_config(hints.config)

    def both(self) -> tuple[Opened, Opened]:
        first = self._open_alone(0)
        second = self._open(1, lender=first)
        first = first or self._open(0, lender=second)
        if self._hf_sides and len(self._prefix_errors) == len(self._hf_sides):
            raise self._prefix_errors[self._hf_sides[0]]
        self._ignoring.warn_of_unused()
        return first, second

    def _refuse_unused_options(self) -> None:
        if not self._hf_sides:
            self._reading.choice.refuse_for_popxl()
        if len(self._hf_sides) == len(self._inputs):
            self._hints.refuse_for_hugging_face()
        if not self._hub_sides:
            check_no_revision(self._reading.revision)

    def _open_alone(self, index: int) -> Opened | None:
        """None if it needs the other side's config."""
        try:
            opened = self._open(index, lender=None)
        except (NoConfigError, NoShapesError):
            return None
        return opened if opened.config else None

    def _open(self, index: int, lender: Opened | None) -> Opened:
        lent = _lent_config(lender) if lender else None
        if index in self._hf_sides:
            return self._open_hugging_face(index, self._given or lent)
        return open_popxl(cast(PopxlLike, self._inputs[index]), self._hints_for(index, lent))

    def _hints_for(self, index: int, lent: FoundConfig | None) -> Hints:
        source, other = self._inputs[index], self._inputs[1 - index]
        if has_manifest(source):
            return Hints(graph=self._hints.graph, salvage=True)
        hints = replace(self._hints, config=self._given, fallback_config=lent, salvage=True)
        if has_headerless_files(other) and not has_headerless_files(source):
            return replace(hints, from_tp=None, from_tp2=None)
        return hints

    def _open_hugging_face(self, index: int, fallback: FoundConfig | None) -> Source:
        source, choice = cast(TorchLike, self._inputs[index]), self._reading.choice
        if index != self._hf_sides[-1]:
            choice = replace(choice, adapter=None)
        is_last_on_hub = index in self._hub_sides[-1:]
        revision = self._reading.revision if is_last_on_hub else None
        reading = replace(self._reading, choice=choice, revision=revision, fallback_config=fallback)
        try:
            return open_source(source, reading)
        except PrefixError as error:  # the prefix may be meant for the other side
            self._prefix_errors[index] = error
            return open_source(source, replace(reading, choice=replace(choice, prefix=None)))


def _is_on_hub(source: Input) -> bool:
    return isinstance(source, (str, os.PathLike)) and local_path(source) is None


def _lent_config(opened: Opened) -> FoundConfig | None:
    companions = opened.companions if isinstance(opened, Source) else opened.state.companions
    return FoundConfig(opened.config, companions) if opened.config else None
