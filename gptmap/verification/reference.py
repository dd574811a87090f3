"""transformers' own modules on the source's weights, one layer at a time."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.stored import ALL, Stored
from gptmap.tensors.kernels import cast, cast_into

SHAPE_FIELDS = ("n_embd", "n_head", "n_inner", "rotary_dim")


class Reference:
    """A model of one layer, with the stock graph's arithmetic, that takes each layer's weights in turn."""

    def __init__(self, tensors: Mapping[str, Stored], config: Mapping[str, Any], dtype: str, tokens: int) -> None:
        import torch
        from transformers import AutoConfig, AutoModel

        self.tensors, self.dtype, self.vocab = tensors, dtype, tensors["wte.weight"].shape[0]
        shape = {name: config[name] for name in SHAPE_FIELDS if name in config}
        small = {"n_layer": 1, "n_positions": tokens, "vocab_size": 1, "bos_token_id": 0, "eos_token_id": 0}
        with torch.random.fork_rng(devices=[]):
            model = AutoModel.from_config(AutoConfig.for_model(config["model_type"], **shape, **small))
        self._model = model.float().eval().requires_grad_(False)
        self._final_norm, model.ln_f = model.ln_f, torch.nn.Identity()
        if hasattr(model, "wpe"):
            model.wpe.weight.zero_()  # the input has its positions added already
        self.layer: dict[str, np.ndarray] = {name: p.numpy() for name, p in model.h[0].named_parameters()}

    def rows(self, name: str, rows: slice = ALL) -> np.ndarray:
        values = cast(self.tensors[name].block(rows, ALL), "float32")
        if not np.isfinite(values).all():
            raise GptmapError(f"{self.tensors[name].name} in the source holds NaN or infinity, so it proves nothing.")
        return values

    def rounded(self, values: np.ndarray) -> np.ndarray:
        return cast(cast(values, self.dtype), "float32")

    def look_up(self, name: str, ids: np.ndarray) -> np.ndarray:
        return np.vstack([self.rows(name, slice(row, row + 1)) for row in ids.tolist()])

    def load_layer(self, number: int) -> None:
        for name, parameter in self.layer.items():
            parameter[...] = self.rows(f"h.{number}.{name}").reshape(parameter.shape)

    def round_layer(self) -> None:
        for parameter in self.layer.values():
            cast_into(cast(parameter, self.dtype), parameter)

    def run_layer(self, x: np.ndarray) -> np.ndarray:
        import torch

        output = self._model(inputs_embeds=torch.from_numpy(x)[None], use_cache=False)
        return np.asarray(output[0][0].numpy())

    def final_norm(self, x: np.ndarray, is_rounded: bool) -> np.ndarray:
        import torch

        for name, parameter in self._final_norm.named_parameters():
            values = self.rows(f"ln_f.{name}")[0]
            parameter.numpy()[...] = self.rounded(values) if is_rounded else values
        return np.asarray(self._final_norm(torch.from_numpy(x)).numpy())
