"""A PopXL application's own config: the live object, or a preset in its YAML file."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.documents import read_yaml
from gptmap.model.config import ModelConfig, check_size
from gptmap.model.table import Layout

PATHS = {
    "layers": "model.layers",
    "hidden": "model.hidden_size",
    "heads": "model.attention.heads",
    "vocab": "model.embedding.vocab_size",
    "positions": "model.embedding.max_positional_length",
    "classes": "inference.mnli_n_classes",
    "tp": "execution.tensor_parallel",
    "tp1": "execution.tensor_parallel_1",
    "tp2": "execution.tensor_parallel_2",
    "dtype": "model.dtype",
    "precision": "model.precision",
    "seed": "model.seed",
    "rotary_dim": "model.attention.rotary_dim",
    "rotary_base": "model.attention.rotary_positional_embeddings_base",
    "quantize_group": "execution.group_quantise_weights",
    "quantize_dim": "execution.group_quantise_dim",
}
SIZES = ("layers", "hidden", "heads", "vocab", "positions", "classes", "tp", "tp1", "tp2")
# What each application assumes for a field that its YAML file leaves out.
GPT2 = {"layers": 12, "hidden": 768, "heads": 12, "vocab": 50257, "positions": 1024, "classes": 3}
GPTJ = {"layers": 28, "hidden": 4096, "heads": 16, "vocab": 50400, "rotary_dim": 64, "quantize_group": 0}
TWO_DIMENSIONAL = {"layers": 96, "hidden": 12288, "heads": 96, "vocab": 50257, "positions": 2048, "tp2": 1}
DEFAULTS = {"gpt2": GPT2, "gptj": GPTJ}
ROTARY_BASE = 10000
ABSENT = object()


@dataclass(frozen=True)
class Application:
    """The fields that the config has, under the keys of PATHS."""

    fields: Mapping[str, Any]
    where: str

    @property
    def is_two_dimensional(self) -> bool:
        return "tp1" in self.fields or "tp2" in self.fields

    def with_defaults(self, model_type: str, layout: Layout) -> Application:
        is_2d = layout.two_dimensional or self.is_two_dimensional
        defaults = TWO_DIMENSIONAL if is_2d else DEFAULTS.get(model_type, {})
        return Application({"dtype": "float16", "tp": self.fields.get("tp1", 1), **defaults, **self.fields}, self.where)

    def degree(self, layout: Layout) -> int | None:
        return self.fields.get("tp1", self.fields.get("tp")) if layout.two_dimensional else self.fields.get("tp")

    def check_model(self, config: ModelConfig) -> None:
        sizes, get = config.sizes, self.fields.get
        equal: dict[str, Any] = {"layers": sizes.layers, "hidden": sizes.hidden, "heads": config.heads}
        room = {"vocab": sizes.vocab}
        if "rotary_dim" in config.fields:
            equal.update(rotary_dim=config.fields["rotary_dim"], rotary_base=ROTARY_BASE)
        else:
            room.update(positions=sizes.positions)
        wrong = {name: own for name, own in equal.items() if get(name, own) != own}
        wrong.update({name: own for name, own in room.items() if get(name, own) < own})
        self.refuse(wrong, "the model")

    def refuse(self, wrong: Mapping[str, Any], other: str) -> None:
        lines = [f"  {PATHS[name]} is {self.fields.get(name)}; {other} has {own}" for name, own in wrong.items()]
        if lines:
            raise GptmapError("\n".join([f"{self.where} does not fit {other}:", *lines]))


def read_application(config: Any, where: str = "The application's config") -> Application:
    found = {name: _lookup(config, path) for name, path in PATHS.items()}
    # A null rotary_dim is a setting: it makes the graph rotate every feature.
    fields = {k: v for k, v in found.items() if v is not ABSENT and (v is not None or k == "rotary_dim")}
    if not fields:
        raise GptmapError(f"{where} has none of an application's fields, such as {PATHS['layers']}.")
    for name in set(SIZES) & set(fields):
        fields[name] = check_size(f"{PATHS[name]} in {where}", fields[name], limits.DIMENSION)
    dtype = fields.get("dtype", fields.get("precision"))
    if dtype is not None:
        dtype = dtype.as_numpy() if hasattr(dtype, "as_numpy") else dtype
        fields["dtype"] = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).rpartition(".")[2]
    return Application(fields, where)


def _lookup(node: Any, path: str) -> Any:
    for key in path.split("."):
        node = node.get(key, ABSENT) if isinstance(node, Mapping) else getattr(node, key, ABSENT)
    return node


def read_preset(file: str | os.PathLike[str] | None, preset: str | None) -> Application | None:
    if file is None:
        if preset is not None:
            raise GptmapError("--preset names an entry of the file that --app-config gives. Pass both.")
        return None
    path = Path(os.path.expanduser(file))
    presets = _lookup(read_yaml(path), "release")
    if not isinstance(presets, Mapping):
        raise GptmapError(f"{path} has no presets under `release`.")
    by_name = {str(name): fields for name, fields in presets.items()}
    if preset not in by_name:
        problem = f"{path} has no preset {preset!r}" if preset else "--app-config needs --preset"
        raise GptmapError(f"{problem}.\nThe presets: {', '.join(by_name)}.")
    return read_application(by_name[preset], f"The preset {preset} in {path}")
