"""The `inspect` function, which describes a model or a checkpoint."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import cast

from gptmap.bridge.health import health_of_state, health_of_tensors
from gptmap.bridge.inputs import open_with
from gptmap.bridge.popxl_source import CheckpointOptions, PopxlSource
from gptmap.bridge.runs import at_step, checkpoints_of_run, for_each_checkpoint
from gptmap.errors import GptmapError, os_errors, warn
from gptmap.formats.documents import read_json
from gptmap.huggingface.key_check import check_body, check_ties
from gptmap.huggingface.source import SourceOptions
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.ipu.checkpoint import SESSION_INFO
from gptmap.ipu.join import Joiner
from gptmap.ipu.recognition import compare_variables
from gptmap.ipu.session import Session
from gptmap.ipu.sharding import Sharding, fitting_degrees
from gptmap.ipu.soundness import mixture_fault, stale_fault
from gptmap.ipu.state import State
from gptmap.kinds import ConfigLike, Globs, GraphName, PathLike, StepChoice, TorchLike, checked_arguments
from gptmap.model.config import HeadTie, ModelConfig
from gptmap.model.dims import Axis, Mesh
from gptmap.model.table import Layout
from gptmap.progress import Progress, reporting
from gptmap.report import Report
from gptmap.results.inspection import Inspection
from gptmap.results.series import Series


@os_errors()
def inspect(
    path_or_id: TorchLike | Session,
    *,
    values: bool = False,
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
    progress: Progress | bool | None = None,
) -> Inspection | Series:
    """Describe a Hugging Face model, a PopXL checkpoint or a live session, and check its names and shapes.

    Args:
        path_or_id: A Hugging Face model in any form that `to_ipu` takes, a PopXL checkpoint's folder, or a live
            session.
        values: Also read every value, to check the run's health. Otherwise only headers are read, and no weights are
            fetched.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        config: The model's config, where the input has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: If the source holds several models, take the one whose names start with this.
        ignore: Glob patterns for the names of tensors to drop, such as "v_head.*".
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of the preset in `app_config`. You can leave it out if only one matches the checkpoint.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.
        graph: Whether a two-dimensional checkpoint is for the "stock" or the "corrected" graph, if its files do not
            say.
        jobs: How many threads to use. Default: one for each core, up to 16.
        progress: True shows a bar. A function is called with the work that is done, and the total.

    Returns:
        The description. With `values`, its `faults` say what is wrong with the run. For a folder of
        checkpoints and no `step`, it is a `Series` with a description of each.

    Raises:
        MismatchError: The tensors are not those that the config describes.
        GptmapError: The input or an option is wrong.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> found = gptmap.inspect(start, values=True)
    >>> found.kind, found.tp, found.faults
    ('popxl', 2, ())
    """
    arguments = checked_arguments(
        locals(), SourceOptions, CheckpointOptions, own="path_or_id values step jobs progress"
    )

    def examine(model: object, progress: Progress | None = None) -> Inspection:
        opened = open_with(model, arguments, headers_only=not values)
        if isinstance(opened, PopxlSource):
            return _inspect_popxl(opened, values, jobs)
        return _inspect_hugging_face(opened, values, jobs)

    if step is None and (saved := checkpoints_of_run(path_or_id)):
        with reporting(progress, counts_bytes=False) as report:
            return for_each_checkpoint(Path(cast(PathLike, path_or_id)), saved, examine, report)
    return examine(*at_step(step, path_or_id))


def _inspect_hugging_face(source: HfStateDict, values: bool, jobs: int | None) -> Inspection:
    check_body(source)
    config = source.config
    model_type = source.config.model_type
    layout = source.config.default_layout
    tensors = {tensor.name: tensor for tensor in source.tensors.values()}
    sizes = source.config_for(layout).with_new_tokens().sizes if layout.classifies else config.sizes
    inspection = Inspection(
        kind="huggingface",
        architecture=model_type.name,
        layout=layout.name,
        dtype=", ".join(sorted({tensor.dtype for tensor in tensors.values()})) if source.origin.has_headers else None,
        layers=sizes["layers"],
        hidden_size=sizes["hidden"],
        heads=sizes["heads"],
        vocab_size=config.vocab_size,
        parameters=_parameters(config, layout, counts_head_once=True),
        bytes=sum(tensor.nbytes for tensor in tensors.values()) if source.origin.has_headers else None,
        has_optimizer=source.has_optimizer,
        bytes_per_ipu={
            tp: Sharding(model_type, layout, Mesh.of(tp), "float16", sizes).bytes_per_ipu()
            for tp in fitting_degrees(model_type, sizes)
        },
    )
    if not values:
        return inspection
    health = health_of_tensors(tensors, jobs)
    if not health.faults:
        health = health._replace(faults=_tie_faults(source))
    source.origin.check_unchanged()
    return replace(inspection, values=health.variables, faults=health.faults)


def _tie_faults(source: HfStateDict) -> tuple[str, ...]:
    try:
        check_ties(source, source.config.default_layout)
    except GptmapError as error:
        return (str(error).replace("\n", " "),)
    return ()


def _inspect_popxl(source: PopxlSource, values: bool, jobs: int | None) -> Inspection:
    config, sharding = _checked(source, with_optimizer=values)
    inspection = _description(source, config, sharding)
    faults = [fault for fault in (stale_fault(source), mixture_fault(source)) if fault]
    if not values:
        for fault in faults:
            warn(fault)
        return inspection
    if config:
        faults = source.faults(config, sharding)
    health = health_of_state(Joiner(source, config.sizes if config else None, sharding), jobs)
    source.origin.check_unchanged()
    return replace(inspection, values=health.variables, faults=(*health.faults, *faults))


def _checked(source: PopxlSource, with_optimizer: bool) -> tuple[ModelConfig | None, Sharding]:
    """Check that a checkpoint's variables match its config, and return the config and the sharding.

    Without a config, only check that the variables match one another.
    """
    if source.config:
        source.check_possible()
        return source.fit_to_model(source.config, with_optimizer)
    sharding = source.form if with_optimizer else replace(source.form, moments=None)
    report = Report()
    compare_variables(sharding, source.variables, report)
    report.raise_any(f"{source.where} is not a whole {sharding.describe()}.")
    return None, sharding


def _description(state: State, config: ModelConfig | None, sharding: Sharding) -> Inspection:
    quantization = sharding.quantization
    layout = sharding.layout
    sizes = sharding.sizes
    knows_dp = state.form.shows_dp or (state.manifest and layout.has_two_graphs)
    return Inspection(
        kind="popxl",
        architecture=sharding.model_type.name,
        layout=layout.name,
        dtype=sharding.dtype,
        layers=sizes["layers"],
        hidden_size=sizes.get("hidden", 0),
        heads=sizes.get("heads"),
        vocab_size=config.vocab_size if config else None,
        parameters=_parameters(config, layout, counts_head_once=False) if config else None,
        bytes=sum(variable.nbytes for variable in state.variables.values()),
        has_optimizer=bool(state.form.moments),
        tp=sharding.mesh.tp,
        tp2=sharding.mesh.tp2 if layout.two_dimensional else None,
        steps=_steps(state),
        quantize_group=quantization.group if quantization else None,
        quantize_dim=quantization.dim if quantization else None,
        attention_tp=sharding.mesh.attention_tp if sharding.model_type.table.has_axis(Axis.ATTENTION) else None,
        dp=sharding.dp if knows_dp else None,
        graph=None if state.graph_is_assumed else sharding.graph,
        sequence_length=sizes.get("sequence_length"),
    )


def _steps(state: State) -> int | None:
    """Return how many steps the run has made, from session_info.json or from the optimizer, whichever is larger."""
    info = read_json(state.training_files[SESSION_INFO]) if SESSION_INFO in state.training_files else {}
    counts = [count for count in (info.get("steps"), *state.steps().values()) if isinstance(count, (int, float))]
    return max((int(count) for count in counts if abs(count) < math.inf), default=None)


def _parameters(config: ModelConfig, layout: Layout, counts_head_once: bool) -> int:
    conventions = config.model_type.conventions
    shapes = config.model_type.table.hf_shapes(layout, config.sizes)
    if counts_head_once and config.is_tied and conventions.tie is HeadTie.WHILE_EQUAL:
        shapes.pop(conventions.head, None)
    return sum(map(math.prod, shapes.values()))
