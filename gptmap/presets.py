"""Named models to start from, such as "gpt2_small". Add your own with `register_preset`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Mapping

from gptmap.architectures import parse_config
from gptmap.errors import GptmapError, require

if TYPE_CHECKING:
    import torch

__all__ = ["PRESETS", "Preset", "get_preset", "register_preset"]


@dataclass(frozen=True)
class Preset:
    """A named model: a config that `gptmap.init`, `HostSession` and `gptmap.training` accept by its name.

    Attributes:
        config: The keys of its config.json.
        batch_shape: The number of sequences in a batch, and their length.
    """

    config: Mapping[str, object]
    batch_shape: tuple[int, int]

    def make_batch(self, seed: int = 0) -> dict[str, torch.Tensor]:
        """Make a batch of random tokens.

        Args:
            seed: The same seed gives the same tokens on any machine.

        Returns:
            `input_ids`, and an `attention_mask` of ones.

        Raises:
            GptmapError: torch is not installed.
        """
        require("A batch", "torch")
        import numpy as np
        import torch

        vocab = parse_config(self.config, "The preset").vocab_size
        ids = torch.from_numpy(np.random.RandomState(seed).randint(vocab, size=self.batch_shape, dtype=np.int64))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


PRESETS: dict[str, Preset] = {}


def register_preset(name: str, config: Mapping[str, object], batch_shape: tuple[int, int]) -> Preset:
    """Add a named model, which lasts until this process ends.

    Args:
        name: What to call it.
        config: The keys of its config.json.
        batch_shape: The number of sequences in a batch, and their length.

    Returns:
        The new preset.

    Raises:
        GptmapError: The name is taken, or the config is wrong.
    """
    if name in PRESETS:
        raise GptmapError(f"There is a preset {name} already.")
    parse_config(config, f"The preset {name}")
    PRESETS[name] = Preset(dict(config), batch_shape)
    return PRESETS[name]


def get_preset(name: str) -> Preset:
    """Look up a built-in or registered model config by its name, such as `gpt2_small`.

    Args:
        name: A key of `PRESETS`.

    Returns:
        The preset.

    Raises:
        GptmapError: There is none of that name.

    >>> get_preset("gpt2_small").config["n_layer"]
    12
    """
    if name not in PRESETS:
        raise GptmapError(f"There is no preset {name}.\nThe presets: {', '.join(PRESETS)}.")
    return PRESETS[name]


def _config(model_type: str, hidden: int, layers: int, heads: int, positions: int, vocab: int) -> dict[str, object]:
    sizes = {"n_embd": hidden, "n_layer": layers, "n_head": heads, "n_positions": positions, "vocab_size": vocab}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id"), min(vocab - 1, 50256))
    return {"model_type": model_type, **sizes, **tokens, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


register_preset("gpt2_micro", _config("gpt2", 32, 2, 4, 64, 128), (4, 64))
register_preset("gpt2_small", _config("gpt2", 768, 12, 12, 1024, 50257), (2, 1024))
register_preset("gpt2_base", _config("gpt2", 1024, 24, 16, 1024, 50257), (2, 1024))
register_preset("gpt3_2.7b", _config("gpt2", 2560, 32, 32, 2048, 50257), (1, 2048))
register_preset("gptj_micro", {**_config("gptj", 32, 2, 4, 64, 128), "rotary_dim": 4}, (4, 64))
register_preset("gptj_6b", {**_config("gptj", 4096, 28, 16, 2048, 50400), "rotary_dim": 64}, (1, 2048))
register_preset("demo_model", _config("gpt2", 32, 2, 4, 64, 128), (4, 64))  # for the examples in docstrings
