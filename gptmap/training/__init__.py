"""Fine-tuning with PyTorch, to prepare a model for the IPU. It needs `pip install '.[train]'`."""

# ruff: noqa: E402

from gptmap.errors import require

require("gptmap.training", "torch", "omegaconf")

from gptmap.presets import PRESETS, Preset, get_preset, register_preset
from gptmap.training.components import (
    initialize_model,
    initialize_model_and_optimizers,
    initialize_optimizer,
    initialize_scheduler,
    shifted_cross_entropy,
)
from gptmap.training.epochs import load_epoch_checkpoint, save_epoch_checkpoint
from gptmap.training.finetuner import Finetuner, get_finetuner
from gptmap.training.recipes import Recipe, prepare_finetune_configs

__all__ = [
    "PRESETS",
    "Finetuner",
    "Preset",
    "Recipe",
    "get_finetuner",
    "get_preset",
    "initialize_model",
    "initialize_model_and_optimizers",
    "initialize_optimizer",
    "initialize_scheduler",
    "load_epoch_checkpoint",
    "prepare_finetune_configs",
    "register_preset",
    "save_epoch_checkpoint",
    "shifted_cross_entropy",
]
