"""The two-dimensional GPT-3 application, which is gpt3_175B in graphcore/examples."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable

import numpy as np

from gptmap.architectures.gpt2.mapping import MODEL_TYPE
from gptmap.errors import GptmapError
from gptmap.ipu.sharding import CORRECTED
from gptmap.launcher.application import Changes, ExampleApplication, Job
from gptmap.launcher.mends import adam_epsilon, optimizer_state
from gptmap.model.config import ModelConfig


def qkv_bias_grouping(changes: Changes) -> bool:
    """Make each IPU add the QKV bias of its own heads. The published graph adds those of other heads."""
    grouped_by = r'add_variable_input\("qkv_bias",.*replica_grouping=self\.{}\.transpose\(\)'
    has_fault = changes.has_fault(
        "modelling/attention.py", faulty=grouped_by.format("rg_tp2"), mended=grouped_by.format("rg_tp1")
    )
    changes.graph = CORRECTED
    if has_fault:
        changes.wrap("modelling.attention:GPTAttentionHeadsTP2D.add_variable_input", _add_variable)
    return has_fault


def _add_variable(add: Callable[..., Any], heads: Any, name: str, *others: Any, **options: Any) -> Any:
    if name == "qkv_bias":
        options["replica_grouping"] = heads.rg_tp1.transpose()
    return add(heads, name, *others, **options)


def layer_norm_gradient(changes: Changes) -> bool:
    """Fix the gradient of the distributed layer norm, which wrongly assumes that the norm's weight is 1.

    The operation gets a weight of 1, and the real weight is applied after it.
    """
    addons = find_spec("popxl_addons")  # a dry run may be on a machine without it
    if addons and addons.origin:
        layer = Path(addons.origin).parent / "layers" / "layer_norm_distributed.py"
        if not changes.has_fault(layer, faulty=r"return layer_norm_distributed\(x,w,b,", mended=r"\*w\+b\n"):
            return False
    changes.wrap("popxl_addons.layers.layer_norm_distributed:layer_norm_distributed", _normalise_then_scale)
    return True


def _normalise_then_scale(normalise: Callable[..., Any], x: Any, weight: Any, bias: Any, **options: Any) -> Any:
    constant = import_module("popxl").constant
    ones = constant(np.ones(weight.shape), weight.dtype)
    zeros = constant(np.zeros(bias.shape), bias.dtype)
    return normalise(x, ones, zeros, **options) * weight + bias


def _check(config: Any, model: ModelConfig) -> None:
    if config.execution.test_mode and (config.checkpoint.save or config.checkpoint.memmap_dir):
        raise GptmapError("With execution.test_mode, the application keeps no trained weight. Turn it off.")


APPLICATION = ExampleApplication(
    "GPT-3 175B",
    MODEL_TYPE,
    config_class="GPTConfig",
    sign=r"(?s)\A(?=.*tensor_parallel_1).*class GPTConfig\(",
    setup="gpt_config_setup",
    jobs=(
        Job(
            ("run_pretraining.py",),
            builder="pretraining",
            yaml="pretraining.yml",
            layout="gpt2-pretraining-2d",
            mends=(qkv_bias_grouping, layer_norm_gradient, optimizer_state, adam_epsilon),
            trains=True,
            needs_tokenizer=False,
        ),
    ),
    memmap_setting="checkpoint.memmap_dir",
    check=_check,
)
