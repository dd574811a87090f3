"""Building a model, its optimizer and its learning-rate schedule, and computing its loss."""

from __future__ import annotations

import math
from typing import Sequence

import torch
import transformers
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedModel

from gptmap.huggingface.configs import read_named_model_or_config
from gptmap.kinds import ConfigLike
from gptmap.model.config import ModelConfig
from gptmap.model.table import Layout

IGNORED_LABEL = -100


def build_model(config: ModelConfig, layout: Layout) -> PreTrainedModel:
    model_class = getattr(transformers, config.model_type.hf_class(layout))
    return model_class(model_class.config_class.from_dict(config.to_json(layout)))


def initialize_model(config: ConfigLike, seed: int | None = None) -> PreTrainedModel:
    """Build a language model with transformers' own random weights.

    Args:
        config: A named model, or a config: a path, a Hub id, a dict or a transformers config.
        seed: Draw the weights from this seed, and leave torch's own generator alone.

    Returns:
        The model.

    Raises:
        GptmapError: The config is wrong, or there is no such preset.

    >>> initialize_model("gpt2_micro", seed=0).config.n_layer
    2
    """
    parsed = read_named_model_or_config(config).config
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        return build_model(parsed, parsed.model_type.table.layouts[0])


def initialize_optimizer(
    model: torch.nn.Module,
    lr: float = 1e-4,
    weight_decay: float = 0.01,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-6,
) -> torch.optim.AdamW:
    """Build AdamW with the two parameter groups that `to_hf` writes: the matrices, then the biases and norms.

    Args:
        model: The model whose parameters are to be trained.
        lr: The learning rate.
        weight_decay: The weight decay of the matrices. The other group has none.
        betas: Adam's two betas.
        eps: Its epsilon. The default is that of the IPU's applications.

    Returns:
        The optimizer.
    """
    groups = [
        {"params": [parameter for parameter in model.parameters() if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in model.parameters() if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=(betas[0], betas[1]), eps=eps)


def initialize_scheduler(optimizer: torch.optim.Optimizer, total_steps: int = 1000, warmup_steps: int = 0) -> LambdaLR:
    """Build a schedule: a linear warm-up, then half a cosine down to zero.

    Args:
        optimizer: The optimizer whose learning rate is to be scheduled.
        total_steps: The step at which the rate reaches zero.
        warmup_steps: The step at which the rate reaches its full value.

    Returns:
        The scheduler.
    """

    def factor(step: int) -> float:
        if step < warmup_steps:
            return step / warmup_steps
        return (1 + math.cos(math.pi * min(1, (step - warmup_steps) / max(1, total_steps - warmup_steps)))) / 2

    return LambdaLR(optimizer, factor)


def initialize_model_and_optimizers(
    config: ConfigLike,
    *,
    lr: float = 1e-4,
    weight_decay: float = 0.01,
    total_steps: int = 1000,
    warmup_steps: int = 0,
    seed: int | None = None,
) -> tuple[PreTrainedModel, torch.optim.AdamW, LambdaLR]:
    """Build a language model, its optimizer and its schedule.

    Args:
        config: A named model, or a config: a path, a Hub id, a dict or a transformers config.
        lr: The learning rate at the peak of the schedule.
        weight_decay: The weight decay of the matrices.
        total_steps: The step at which the rate reaches zero.
        warmup_steps: The step at which the rate reaches its full value.
        seed: Draw the weights from this seed.

    Returns:
        The model, the optimizer and the scheduler.

    Raises:
        GptmapError: The config is wrong, or there is no such preset.
    """
    model = initialize_model(config, seed)
    optimizer = initialize_optimizer(model, lr, weight_decay)
    return model, optimizer, initialize_scheduler(optimizer, total_steps, warmup_steps)


def shifted_cross_entropy(
    logits: torch.Tensor, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None
) -> torch.Tensor:
    """Compute the loss of predicting each token from those before it.

    Args:
        logits: The model's logits, of shape (batch, tokens, vocabulary).
        input_ids: The tokens that it was given.
        attention_mask: Zero for the tokens that do not count.

    Returns:
        The mean loss.
    """
    labels = input_ids if attention_mask is None else input_ids.masked_fill(attention_mask == 0, IGNORED_LABEL)
    return torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), ignore_index=IGNORED_LABEL
    )
