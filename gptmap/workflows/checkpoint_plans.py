"""From a logical model and a target to the plan of a PopXL checkpoint."""

from __future__ import annotations

from dataclasses import replace

from gptmap.errors import GptmapError, warn
from gptmap.formats.documents import read_json
from gptmap.ipu.checkpoint_reader import SESSION_INFO
from gptmap.ipu.checkpoint_writer import plan_checkpoint
from gptmap.ipu.sharding import STOCK, Sharding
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
    model = for_graph(model, sharding, graph_is_assumed=target.graph is None)
    plan = plan_checkpoint(model, sharding, pad_rows=filling.pad_rows, seed=seed, memmap=target.memmap)
    return Planned(model, plan, sharding.summary())


def planned_reshard(source: PopxlSource, target: Target, with_optimizer: bool, requantize: bool) -> Planned:
    state, config = source.state, source.state.held_config(source.known_config())
    check_requantize(state.found, requantize)
    layout = target.choose_layout(config, state.found.layout)
    target = target.with_preset(config, layout).inheriting(state.found, layout, state.manifest)
    stock_mesh = target.degrees.mesh() if layout.stock_graph and target.graph == STOCK else None
    model, _ = source.read(with_optimizer, stock_mesh)
    return planned_checkpoint(carry_training(model, layout, bool(target.four_bit.group)), layout, target)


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


def warn_of_hidden_optimizer(model: Model) -> None:
    architecture = model.config.architecture
    if model.adam and architecture.training and not architecture.training.optimizer_in_state:
        warn(
            f"The stock {architecture.title} scripts leave the optimizer out of session.state, and would load nothing "
            "from this checkpoint. Build the state as NamedTensors(fwd=..., optim=...) first."
        )
