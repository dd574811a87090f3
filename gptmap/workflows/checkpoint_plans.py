"""From a logical model and a target to the plan of a PopXL checkpoint."""

from __future__ import annotations

from dataclasses import replace

from gptmap.errors import GptmapError, warn
from gptmap.formats.documents import read_json
from gptmap.ipu.checkpoint_reader import SESSION_INFO
from gptmap.ipu.checkpoint_writer import plan_checkpoint
from gptmap.ipu.sharding import CORRECTED, Sharding
from gptmap.ipu.splitting import for_graph
from gptmap.ipu.target import Target
from gptmap.model.layout import Layout
from gptmap.model.logical import Model
from gptmap.model.retargeting import retarget
from gptmap.running.output import Planned
from gptmap.spelling import option
from gptmap.tensors.sampling import DEFAULT_SEED
from gptmap.workflows.popxl_sources import PopxlSource


def planned_checkpoint(model: Model, layout: Layout, target: Target) -> Planned:
    filling = target.filling
    seed = DEFAULT_SEED if filling.seed is None else filling.seed
    model = retarget(model, layout, filling.classes, seed)
    sharding = target.sharding(model.config, layout, model.adam.dtypes if model.adam else None)
    target.warn_of_vocab(sharding)
    target.check_mappable(sharding, has_trained_moments=bool(model.adam and model.adam.step))
    model = for_graph(model, sharding)
    plan = plan_checkpoint(model, sharding, pad_rows=filling.pad_rows, seed=seed, memmap=target.memmap)
    return Planned(model, plan, sharding.summary())


def planned_reshard(
    source: PopxlSource, target: Target, with_optimizer: bool, requantize: bool, allow_mismatch: bool
) -> Planned:
    state, config = source.state, source.state.held_config(source.known_config())
    check_requantize(state.found, requantize)
    layout = target.choose_layout(config, state.found.layout)
    target = target.with_preset(config, layout).inheriting(state.found, layout, state.manifest)
    stock_mesh = target.degrees.mesh() if layout.stock_graph and target.graph != CORRECTED else None
    model, _ = source.read(with_optimizer, stock_mesh)
    _check_nothing_is_dropped_unasked(model, layout, target)
    model = carry_training(model, layout, bool(target.four_bit.group))
    # A run maps its moments whether or not its script has them in its state.
    if state.is_mapped_folder and not (state.manifest and state.manifest.has_optimizer):
        check_scripts_load(model, target, allow_mismatch or source.salvage, f"on with {option('drop_optimizer', True)}")
    return planned_checkpoint(model, layout, target)


def _check_nothing_is_dropped_unasked(model: Model, layout: Layout, target: Target) -> None:
    if target.layout or layout.task is model.layout.task:
        return
    if model.layout.classifies or (model.adam and model.adam.step and not target.preset):
        lost = "score head" if model.layout.classifies else "optimizer state"
        raise GptmapError(
            f"These options need {layout.name}, which is another task than {model.layout.name}, so the {lost} would "
            f"be dropped.\nIf you mean that, pass {option('layout', layout.name)}."
        )


def check_requantize(old: Sharding, requantize: bool) -> None:
    if old.quantization and not requantize:
        raise GptmapError(
            "The weights are quantised, and decoding and quantising them again loses more precision.\n"
            f"Convert the original model afresh, or accept the loss with {option('requantize', True)}."
        )


def carry_training(model: Model, layout: Layout, is_quantized: bool) -> Model:
    """A run's state means something only to the same task, on weights that can be trained."""
    if layout.task is model.layout.task and not is_quantized:
        return model
    files = dict(model.training_files)
    if SESSION_INFO in files and not any(read_json(files[SESSION_INFO]).values()):
        del files[SESSION_INFO]  # a new checkpoint's: there is nothing to lose
    dropped = ["the optimizer state", *files] if model.adam else list(files)
    if dropped:
        reason = "quantised weights cannot be trained" if is_quantized else f"{layout.name} is another task"
        warn(f"Dropping {', '.join(dropped)}: {reason}.")
    return replace(model, adam=None, training_files={})


def check_scripts_load(model: Model, target: Target, has_patch: bool, without_state: str) -> None:
    """Optimizer state changes the name of every variable, and a session passes over names that it lacks."""
    architecture = model.config.architecture
    is_hidden = architecture.training and not architecture.training.optimizer_in_state
    if model.adam and is_hidden and not (has_patch or target.memmap):
        raise GptmapError(
            f"The published {architecture.title} scripts leave the optimizer out of session.state, so they would load "
            "no weight from this checkpoint, and train on.\nPatch the script to build its state as "
            "NamedTensors(fwd=..., optim=...), as docs/continue-a-run.md shows, and say so with "
            f"{option('allow_config_mismatch', True)}. Or go {without_state}."
        )
