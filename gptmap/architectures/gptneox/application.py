"""The settings of Graphcore's Dolly application."""

from __future__ import annotations

from typing import cast

from gptmap.architectures.gptneox.config import GPTNeoXConfig
from gptmap.model.application import ATTENTION_DEGREE, ONE_DEGREE, Application, Setting, model_settings
from gptmap.model.arithmetic import ROTARY_BASE

SETTINGS = {
    **model_settings(GPTNeoXConfig.SIZE_KEYS, layers=36, hidden=5120, heads=40, vocab=50280),
    **ONE_DEGREE,
    **ATTENTION_DEGREE,
    "rotary_dim": Setting("model.attention.rotary_dim", 32, "rotary_dim"),
    "rotary_base": Setting(
        "model.attention.rotary_positional_embeddings_base", ROTARY_BASE, "rotary_emb_base", kind=float
    ),
}


def _complete_config(fields: dict[str, object]) -> None:
    hidden, heads = cast(int, fields["hidden_size"]), cast(int, fields["num_attention_heads"])
    rotated = cast(int, fields.pop("rotary_dim"))
    fields["rotary_pct"] = _rotated_share(rotated, head_size=max(1, hidden // heads))
    fields.update(intermediate_size=4 * hidden, hidden_act="gelu_new")
    fields.update(bos_token_id=None, eos_token_id=None)  # transformers' defaults are not Dolly's or Pythia's


def _rotated_share(rotated: int, head_size: int) -> float:
    """transformers multiplies it by the head size and truncates, which must give `rotated` again."""
    share = rotated / head_size
    return share if int(head_size * share) == rotated else (rotated + 0.5) / head_size


APPLICATIONS = (Application(SETTINGS, complete_config=_complete_config),)
