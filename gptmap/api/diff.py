"""The `diff` function, which compares two models."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import Mapping, Union, cast

from gptmap.bridge.comparison import DiffSide, compare_sides, folded, side_of_model, side_of_source, with_bias_rows
from gptmap.bridge.popxl_source import CheckpointOptions, PopxlLike, PopxlSource, open_popxl
from gptmap.bridge.runs import at_step
from gptmap.classifier import without_score_bias
from gptmap.errors import GptmapError, option, os_errors
from gptmap.huggingface.assembly import assemble_model
from gptmap.huggingface.configs import ModelDescription, read_config
from gptmap.huggingface.hub import check_no_revision, local_path, waiting_once
from gptmap.huggingface.source import NoConfigError, SourceOptions, open_source
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.huggingface.tensor_names import IgnoreGlobs, PrefixError
from gptmap.ipu.checkpoint import NoShapesError, has_headerless_files, has_manifest, is_popxl
from gptmap.ipu.join import join_model
from gptmap.ipu.session import Session
from gptmap.ipu.sharding import STOCK
from gptmap.kinds import ConfigLike, Globs, GraphName, PathLike, StepChoice, TorchLike, checked_arguments, options_of
from gptmap.model.config import ModelConfig
from gptmap.model.dims import Mesh
from gptmap.results.difference import Difference
from gptmap.tensors.kernels import tolerating_non_finite
from gptmap.tensors.matrix import Matrix

DiffInput = Union[TorchLike, Session]
OpenedSide = Union[HfStateDict, PopxlSource]


@os_errors()
@waiting_once()
def diff(
    a: TorchLike | Session,
    b: TorchLike | Session,
    *,
    tolerance: float | None = None,
    step: StepChoice | None = None,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    app_config: PathLike | None = None,
    preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    graph: GraphName | None = None,
    jobs: int | None = None,
) -> Difference:
    """Compare two models in any form: their tensors, the settings that affect their outputs, and their tokenizers.

    Each pair of tensors is cast to the narrower of its two dtypes. Sharding, padding and folded biases are not
    differences. If one model has no config, give it as `config` or `app_config`. Otherwise the other model's config is
    used for both.

    Args:
        a: A Hugging Face model in any form that `to_ipu` takes, a PopXL checkpoint's folder, or a live session.
        b: The other model, in any of those forms. Changes are relative to `a`.
        tolerance: Count a tensor as equal if its relative change is at most this.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        config: The config for a model that has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit of the model that is on the Hub. If both are, it applies to `b`.
        prefix: If a Hugging Face file holds several models, take the one whose names start with this.
        ignore: Glob patterns for the names of tensors to drop, such as "v_head.*".
        adapter: A PEFT LoRA adapter to merge into the Hugging Face model. If both are such models, it applies to `b`.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of the preset in `app_config`. You can leave it out if only one matches the checkpoint.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.
        graph: Whether a two-dimensional checkpoint is for the "stock" or the "corrected" graph, if its files do not
            say.
        jobs: How many threads to use. Default: one for each core, up to 16.

    Returns:
        The relative change of each tensor. The result counts as true if the models are equal.

    Raises:
        MismatchError: The tensors are not those that the config describes.
        GptmapError: The input or an option is wrong, or the two are of different families.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> model = gptmap.to_hf(start, "model").path
    >>> gptmap.diff(start, model).equal
    True
    >>> gptmap.diff(start, gptmap.init("demo_model", "other", tp=1, seed=7).path).equal
    False
    """
    arguments = checked_arguments(locals(), SourceOptions, CheckpointOptions, own="a b tolerance step jobs")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise GptmapError(f"{option('tolerance', tolerance)} must be a number, and cannot be negative.")
    a, b = at_step(step, a, b)
    checkpoint_options = options_of(CheckpointOptions, arguments, salvage=True)
    first, second = _SideOpener(a, b, checkpoint_options, options_of(SourceOptions, arguments, config=None)).open_both()
    model_type = _config(first).model_type
    other = _config(second).model_type
    if other.plain_name != model_type.plain_name:
        raise GptmapError(f"One side is a {model_type.title}, and the other a {other.title}.")
    difference = compare_sides(_side(first, second), _side(second, first), tolerance, jobs)
    for opened in (first, second):
        opened.origin.check_unchanged()
    return difference


def _config(opened: OpenedSide) -> ModelConfig:
    return opened.config if isinstance(opened, HfStateDict) else opened.known_config()


def _side(opened: OpenedSide, other: OpenedSide) -> DiffSide:
    mesh = _stock_mesh(other)
    if isinstance(opened, HfStateDict):
        side = side_of_source(opened)
        model = assemble_model(opened, side.layout) if mesh else None
    else:
        opened.check_possible()
        model, sharding = opened.read()
        model.run_checks()
        # Hugging Face's classifier has the score bias folded in, and another checkpoint has it as it is.
        is_against_export = isinstance(other, HfStateDict) and bool(other.config.classes)
        if is_against_export:
            model = without_score_bias(model, "float32")
        side = side_of_model(model, sharding.dtype, with_score_bias=not is_against_export)
        side = side._replace(states_answers=not opened.config_is_a_presets)
    if model and mesh:
        side = folded(side, model, mesh)
    return with_bias_rows(side, _unequal_biases(opened))


def _unequal_biases(opened: OpenedSide) -> Mapping[str, Matrix]:
    """Return the QKV biases that were stored in several copies by the stock graph, and whose copies now differ."""
    mesh = _stock_mesh(opened)
    stock_graph = _config(opened).model_type.application.edits.stock_graph
    if not (isinstance(opened, PopxlSource) and mesh and stock_graph):
        return {}
    config, sharding = opened.fit_to_model(opened.known_config(), with_optimizer=False)
    with tolerating_non_finite():
        return stock_graph.unequal_biases(join_model(opened, config, sharding, keep_bias_rows=True), mesh)


def _stock_mesh(opened: OpenedSide) -> Mesh | None:
    if isinstance(opened, PopxlSource) and opened.form.graph == STOCK:
        return opened.form.mesh
    return None


class _SideOpener:
    """Opens the two models of a `diff`, and passes each option to the model that it applies to."""

    def __init__(self, a: DiffInput, b: DiffInput, options: CheckpointOptions, source_options: SourceOptions) -> None:
        self._inputs = (a, b)
        self._checkpoint_options = options
        self._globs = IgnoreGlobs(source_options.ignore)
        self._source_options = replace(source_options, shared_globs=self._globs)
        self._hf_sides = [index for index, side in enumerate(self._inputs) if not is_popxl(side)]
        self._hub_sides = [index for index in self._hf_sides if _is_on_hub(self._inputs[index])]
        self._prefix_errors: dict[int, PrefixError] = {}
        self._refuse_unused_options()
        self._given = None if options.config is None else read_config(options.config)

    def open_both(self) -> tuple[OpenedSide, OpenedSide]:
        first = self._open_alone(0)
        second = self._open(1, other_side=first)
        first = first or self._open(0, other_side=second)
        if self._hf_sides and len(self._prefix_errors) == len(self._hf_sides):
            raise self._prefix_errors[self._hf_sides[0]]
        self._globs.warn_of_unused()
        return first, second

    def _refuse_unused_options(self) -> None:
        if not self._hf_sides:
            self._source_options.refuse_for_popxl()
        if len(self._hf_sides) == len(self._inputs):
            self._checkpoint_options.refuse_for_hugging_face()
        if not self._hub_sides:
            check_no_revision(self._source_options.revision)

    def _open_alone(self, index: int) -> OpenedSide | None:
        """Open one of the two models. Return None if it cannot be opened without the other one's config."""
        try:
            opened = self._open(index, other_side=None)
        except (NoConfigError, NoShapesError):
            return None
        return opened if opened.config else None

    def _open(self, index: int, other_side: OpenedSide | None) -> OpenedSide:
        other_description = _description_of(other_side) if other_side else None
        if index in self._hf_sides:
            return self._open_hugging_face(index, self._given or other_description)
        return open_popxl(cast(PopxlLike, self._inputs[index]), self._options_for(index, other_description))

    def _options_for(self, index: int, other_description: ModelDescription | None) -> CheckpointOptions:
        source = self._inputs[index]
        other = self._inputs[1 - index]
        if has_manifest(source):
            return CheckpointOptions(graph=self._checkpoint_options.graph, salvage=True)
        options = replace(self._checkpoint_options, config=self._given, fallback_config=other_description)
        if has_headerless_files(other) and not has_headerless_files(source):
            return replace(options, from_tp=None, from_tp2=None)
        return options

    def _open_hugging_face(self, index: int, fallback: ModelDescription | None) -> HfStateDict:
        source = cast(TorchLike, self._inputs[index])
        options = replace(self._source_options, fallback_config=fallback)
        if index != self._hf_sides[-1]:
            options = replace(options, adapter=None)
        if index not in self._hub_sides[-1:]:
            options = replace(options, revision=None)
        try:
            return open_source(source, options)
        except PrefixError as error:  # the prefix may be meant for the other side
            self._prefix_errors[index] = error
            return open_source(source, replace(options, prefix=None))


def _is_on_hub(source: DiffInput) -> bool:
    return isinstance(source, (str, os.PathLike)) and local_path(source) is None


def _description_of(opened: OpenedSide) -> ModelDescription | None:
    return ModelDescription(opened.config, opened.tokenizer_files) if opened.config else None
