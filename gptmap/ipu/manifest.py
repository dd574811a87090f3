"""gptmap.json: what a checkpoint's own files do not record. It names no path, so equal inputs give equal bytes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.documents import json_bytes, read_json
from gptmap.ipu.fitting import describe
from gptmap.ipu.sharding import Sharding
from gptmap.model.config import ModelConfig, check_size, parse_config
from gptmap.model.geometry import Mesh
from gptmap.model.logical import Model

MANIFEST = "gptmap.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    path: Path
    config: ModelConfig
    layout: str
    mesh: Mesh
    dtype: str
    vocab: int  # the session's
    positions: int
    step: int
    groups: Sequence[Mapping[str, Any]]

    def confirm(self, config: ModelConfig, sharding: Sharding) -> Sharding:
        """Check what the variables and a given config say against this record, and add the session's exact sizes."""
        if (self.layout, self.mesh, self.dtype) != (sharding.layout.name, sharding.mesh, sharding.dtype):
            raise GptmapError(
                f"{self.path} says {self.layout}, tp {self.mesh.tp}, tp2 {self.mesh.tp2}, {self.dtype}, but the "
                f"variables are {describe(sharding)}, {sharding.dtype}.\nIf it is stale, remove it and pass --config."
            )
        for name in ("n_head", "vocab_size", "n_positions", "rotary_dim"):
            given, recorded = config.fields.get(name), self.config.fields.get(name)
            if given != recorded:
                raise GptmapError(f"The config has {name} = {given}, but {self.path} records {recorded}.")
        exact = replace(sharding, sizes=sharding.sizes._replace(vocab=self.vocab, positions=self.positions))
        if exact.variables() != sharding.variables():
            raise GptmapError(
                f"{self.path} records a session of {self.vocab} tokens and {self.positions} positions, which the "
                "embeddings' shapes contradict.\nIf it is stale, remove it and pass --config."
            )
        return exact


def manifest_bytes(model: Model, sharding: Sharding, options: Mapping[str, Any]) -> bytes:
    quantization, adam = sharding.quantization, model.adam if sharding.moments else None
    return json_bytes(
        {
            "format_version": FORMAT_VERSION,
            "layout": sharding.layout.name,
            "tp": sharding.mesh.tp,
            "tp2": sharding.mesh.tp2,
            "dtype": sharding.dtype,
            "config": model.config.to_json(sharding.layout),
            "options": {
                **options,
                "quantize_group": quantization.group if quantization else 0,
                "quantize_dim": quantization.dim if quantization else -1,
                "vocab_size": sharding.sizes.vocab,
                "positions": sharding.sizes.positions,
            },
            "optimizer": {"step": adam.step, "groups": list(adam.groups)} if adam else None,
        }
    )


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: np.asarray(x, float).reshape((2,) if key == "betas" else ()).tolist() for key, x in group.items()}


def read_manifest(path: Path) -> Manifest:
    raw = read_json(path)
    version = raw.get("format_version")
    if version != FORMAT_VERSION:
        way_out = "Upgrade gptmap." if isinstance(version, int) else "Remove it and pass --config."
        raise GptmapError(f"{path} has format version {version!r}, and this gptmap reads {FORMAT_VERSION}. {way_out}")
    try:
        options, optimizer = raw["options"], raw["optimizer"] or {"step": 0, "groups": []}
        numbers = {"tp": raw["tp"], "tp2": raw["tp2"], **{name: options[name] for name in ("vocab_size", "positions")}}
        tp, tp2, vocab, positions = (check_size(f"{k} in {path}", v, limits.DIMENSION) for k, v in numbers.items())
        groups = [_hyperparameters(group) for group in optimizer["groups"]]
        if len(groups) not in (0, 2):
            raise ValueError("optimizer.groups must hold two groups or none")
        config, step = parse_config(raw["config"], str(path)), int(optimizer["step"])
        return Manifest(path, config, raw["layout"], Mesh(tp, tp2), raw["dtype"], vocab, positions, step, groups)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise GptmapError(f"{path} is damaged ({error!r}).\nRestore it, or remove it and pass --config.") from error
