"""The settings of Graphcore's Dolly application."""

from __future__ import annotations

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
    hidden, heads, rotated = (int(str(fields[key])) for key in ("hidden_size", "num_attention_heads", "rotary_dim"))
    head_size = max(1, hidden // heads)
    share = rotated / head_size
    if int(head_size * share) != rotated:  # transformers truncates this product
        share = (rotated + 0.5) / head_size
    del fields["rotary_dim"]
    fields.update(rotary_pct=share, intermediate_size=4 * hidden, hidden_act="gelu_new")


APPLICATIONS = (Application(SETTINGS, complete_config=_complete_config),)
