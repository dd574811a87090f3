"""The settings of Graphcore's T5 application."""

from __future__ import annotations

from gptmap.architectures.t5.config import T5Config
from gptmap.model.application import ONE_DEGREE, Application, Rule, Setting, model_settings

SETTINGS = {
    **model_settings(T5Config.SIZE_KEYS, layers=24, hidden=4096, heads=64, vocab=32128),
    **ONE_DEGREE,
    "inner": Setting("model.d_ff", 10240, "d_ff"),
    "eps": Setting("model.eps", 1e-5, "layer_norm_epsilon", Rule.ADVISED, kind=float),
    "head_size": Setting("model.attention.d_kv", 64, "d_kv"),
    "buckets": Setting("model.attention.relative_attention_num_buckets", 32, "relative_attention_num_buckets"),
    "distance": Setting("model.attention.relative_attention_max_distance", 128, "relative_attention_max_distance"),
}


def _complete_config(fields: dict[str, object]) -> None:
    fields.update(feed_forward_proj="gated-gelu", tie_word_embeddings=False)


APPLICATIONS = (Application(SETTINGS, complete_config=_complete_config),)
