"""The settings of Graphcore's GPT-J application."""

from __future__ import annotations

from gptmap.architectures.gptj.config import GPTJConfig
from gptmap.model.application import ONE_DEGREE, Application, Setting, model_settings
from gptmap.model.arithmetic import ROTARY_BASE

SETTINGS = {
    **model_settings(GPTJConfig.SIZE_KEYS, layers=28, hidden=4096, heads=16, vocab=50400),
    **ONE_DEGREE,
    # A null makes the graph rotate every feature.
    "rotary_dim": Setting("model.attention.rotary_dim", 64, "rotary_dim", null_is_a_value=True),
    "rotary_base": Setting("model.attention.rotary_positional_embeddings_base", ROTARY_BASE, "rotary_base", kind=float),
    "quantize_group": Setting("execution.group_quantise_weights", 0, kind=object),
    "quantize_dim": Setting("execution.group_quantise_dim", -1, kind=object),
}


def _complete_config(fields: dict[str, object]) -> None:
    del fields["rotary_base"]  # transformers has no key for it


APPLICATIONS = (Application(SETTINGS, complete_config=_complete_config),)
