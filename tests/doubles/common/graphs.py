"""What the doubles' builders and scripts share."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import probe
from popxl_addons import NamedTensors, Variable
from popxl_addons.optimizers.adam import AdamOptimizerStep

from gptmap.architectures import MODEL_TYPES
from gptmap.ipu.app_config import AppConfig
from gptmap.ipu.target import Target


def build(config, layout_name, trains=False, graph=None, memmap_dir=None):
    """Return an IR, its weights and its optimizer's variables. Weights start as NaN, except for a score head."""
    layouts = ((entry, layout) for entry in MODEL_TYPES for layout in entry.table.layouts)
    model_type, layout = next((entry, layout) for entry, layout in layouts if layout.name == layout_name)
    model = AppConfig(config).settings(model_type, layout).model_config(model_type)
    target = Target(app_preset=AppConfig(config), graph=graph).with_preset(model, layout)
    sharding = target.sharding(
        replace(model, classes=target.classes or 0), layout, ("float32",) * 2 if trains else None
    )
    weights = {}
    optimizer = {}
    for name, spec in sharding.variables().items():
        is_moment = name.startswith("optim.")
        is_empty = spec.dtype.startswith("float") and not is_moment and "score" not in name
        data = np.full(spec.shape, np.nan if is_empty else 0, spec.dtype)
        if memmap_dir:
            file = Path(memmap_dir, layout.mapped_file(name))
            data = np.memmap(file, spec.dtype, "r+" if file.exists() else "w+", shape=spec.shape)
        assignment = sharding.bias_row_assignment() * sharding.dp if name.endswith("qkv_bias") else None
        variable = Variable(f"model.{name}" if is_moment else f"model.fwd.{name}", data, assignment)
        (optimizer if is_moment else weights)[name.replace("optim.", "", 1)] = variable
    if trains:
        AdamOptimizerStep().create_graph(eps=1e-6)
    ir = SimpleNamespace(main_graph=SimpleNamespace(variables=[*weights.values(), *optimizer.values()]), trains=trains)
    return ir, NamedTensors.from_dict(weights), NamedTensors.from_dict(optimizer)


class Loader:
    def save(self, filename):
        Path(filename).write_text(f"after {probe.events.count('run')} batches")

    def resume(self, filename):
        probe.seen["position"] = Path(filename).read_text()


def train(config, session, pretrained):
    """Load as the training scripts do, and return their loop."""
    from modelling.hf_mapping import hf_mapping_lm_tp

    session.session_state["lr_schedule"] = {"steps": config.training.steps}
    session.dataloader = Loader()
    if config.checkpoint.load is not None:
        session.load_checkpoint(config.checkpoint.load)
    elif pretrained:
        session.write_variables_data(hf_mapping_lm_tp(config, session, pretrained))

    def loop():
        for step in range(session.session_state["steps"], session.session_state["lr_schedule"]["steps"] + 1):
            session.run()
            is_due = config.checkpoint.steps and step % config.checkpoint.steps == 0
            if config.checkpoint.save and (is_due or step == config.training.steps):
                session.save_checkpoint(f"{config.checkpoint.save}_train_step_{step}")

    return loop
