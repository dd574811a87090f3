"""Named models to start from, each with a seeded batch maker. Users add their own with `register_preset`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Mapping

from gptmap.errors import GptmapError
from gptmap.extras import require
from gptmap.model.config import parse_config

if TYPE_CHECKING:
    import torch

__all__ = ["PRESETS", "Preset", "get_preset", "register_preset"]


@dataclass(frozen=True)
class Preset:
    config: Mapping[str, Any]  # as in config.json
    batch_shape: tuple[int, int]

    def make_batch(self, seed: int = 0) -> dict[str, torch.Tensor]:
        """Random `input_ids`, the same on any stack, and an `attention_mask` of ones."""
        require("A batch", "torch")
        import numpy as np
        import torch

        vocab = parse_config(self.config, "The preset").sizes.vocab
        ids = torch.from_numpy(np.random.RandomState(seed).randint(vocab, size=self.batch_shape, dtype=np.int64))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


PRESETS: dict[str, Preset] = {}


def register_preset(name: str, config: Mapping[str, Any], batch_shape: tuple[int, int]) -> Preset:
    if name in PRESETS:
        raise GptmapError(f"There is a preset {name} already.")
    parse_config(config, f"The preset {name}")
    PRESETS[name] = Preset(dict(config), batch_shape)
    return PRESETS[name]


def get_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise GptmapError(f"There is no preset {name}.\nThe presets: {', '.join(PRESETS)}.")
    return PRESETS[name]


def _config(model_type: str, hidden: int, layers: int, heads: int, positions: int, vocab: int) -> dict[str, Any]:
    sizes = {"n_embd": hidden, "n_layer": layers, "n_head": heads, "n_positions": positions, "vocab_size": vocab}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id"), min(vocab - 1, 50256))
    return {"model_type": model_type, **sizes, **tokens, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


register_preset("gpt2_micro", _config("gpt2", 32, 2, 4, 64, 128), (4, 64))
register_preset("gpt2_small", _config("gpt2", 768, 12, 12, 1024, 50257), (2, 1024))
register_preset("gpt2_base", _config("gpt2", 1024, 24, 16, 1024, 50257), (2, 1024))
register_preset("gpt3_2.7b", _config("gpt2", 2560, 32, 32, 2048, 50257), (1, 2048))
register_preset("gptj_micro", {**_config("gptj", 32, 2, 4, 64, 128), "rotary_dim": 4}, (4, 64))
register_preset("gptj_6b", {**_config("gptj", 4096, 28, 16, 2048, 50400), "rotary_dim": 64}, (1, 2048))
