"""Reading and writing gptmap.json, which records a checkpoint's config and options.

It has no path and no time in it, so equal inputs give equal bytes.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from gptmap import limits
from gptmap.architectures import parse_config
from gptmap.errors import GptmapError, option
from gptmap.formats.documents import json_bytes, read_json
from gptmap.ipu.sharding import CORRECTED, STOCK, Sharding
from gptmap.model.config import CACHE_KEYS, ModelConfig
from gptmap.model.dims import EXTENSIBLE_SIZES, Axis, Mesh, Sizes
from gptmap.model.unsharded import AdamState, Model

MANIFEST = "gptmap.json"
FORMAT_VERSION = 2
READABLE_VERSIONS = (1, 2)  # they have the same keys
SIZE_OPTIONS = {"vocab": "vocab_size", "positions": "positions", "sequence_length": "sequence_length"}


class Manifest(NamedTuple):
    """The parsed contents of a checkpoint's gptmap.json."""

    path: Path
    config: ModelConfig
    layout: str
    mesh: Mesh
    dtype: str
    sizes: Sizes  # those of the session that may differ from the model's
    sequence_length: int | None  # the session's, if it was known
    dp: int
    graph: str
    pad_rows: str | None
    has_optimizer: bool
    step: int
    uneven_steps: frozenset[float]  # the step counts, if some weights were frozen for a while
    groups: Sequence[Mapping[str, object]]

    def stale(self, problem: str) -> GptmapError:
        return GptmapError(f"{self.path} {problem}.\nIf it is stale, remove it and pass {option('config')}.")

    def check_arithmetic(self, config: ModelConfig) -> None:
        """Refuse a config whose settings, such as the activation function, contradict those in gptmap.json."""
        if config.model_type.application is not self.config.model_type.application:
            return  # the variables show that, and their message says more
        recorded = self.config.arithmetic()
        passed_over = {
            *config.SIZE_KEYS.values(),
            *CACHE_KEYS,
            "layer_types",
        }  # a window is held to the session's length
        for key, given in config.arithmetic().items():
            if key not in passed_over and given != recorded.get(key, given):
                raise GptmapError(
                    f"The config has {key} = {given!r}, but {self.path} records {recorded[key]!r}.\n"
                    f"Leave out {option('config')}, or remove that file if it is stale."
                )

    def confirm(self, config: ModelConfig, sharding: Sharding) -> Sharding:
        """Check the variables and a config against gptmap.json, and return the sharding with its unpadded sizes."""
        if (self.layout, self.mesh, self.dtype) != (sharding.layout.name, sharding.mesh, sharding.dtype):
            raise self.stale(
                f"says {self.layout}, tp {self.mesh.tp}, tp2 {self.mesh.tp2}, {self.dtype}, but the "
                f"variables are {sharding.describe()}, {sharding.dtype}"
            )
        # A run may have trained the session's spare rows, so a config may claim those.
        room = {config.SIZE_KEYS[name]: size for name, size in self.sizes.items() if name in EXTENSIBLE_SIZES}
        for key in config.UNSEEN_KEYS:
            given = getattr(config, key)
            recorded = getattr(self.config, key)
            if given != recorded and not (key in room and recorded < given <= room[key]):
                raise GptmapError(f"The config has {key} = {given}, but {self.path} records {recorded}.")
        exact = sharding.resized(**{name: size for name, size in self.sizes.items() if name in sharding.sizes})
        is_too_small = any(size < config.sizes.get(name, 0) for name, size in self.sizes.items())
        if is_too_small or exact.variables() != sharding.variables():
            sizes = " and ".join(f"{SIZE_OPTIONS[name]} {size}" for name, size in self.sizes.items())
            raise self.stale(f"records a session of {sizes}, which the variables' shapes or the config contradict")
        return exact


def manifest_bytes(model: Model, sharding: Sharding, options: Mapping[str, object]) -> bytes:
    quantization = sharding.quantization
    adam = model.adam if sharding.moments else None
    recorded = {
        **options,
        "quantize_group": quantization.group if quantization else 0,
        "quantize_dim": quantization.dim if quantization else -1,
        **{key: sharding.sizes[name] for name, key in SIZE_OPTIONS.items() if name in sharding.sizes},
    }
    if sharding.model_type.table.has_axis(Axis.ATTENTION):
        recorded["attention_tp"] = sharding.mesh.attention_tp
    if sharding.layout.has_two_graphs:
        recorded["graph"] = sharding.graph
    if sharding.layout.has_two_graphs and sharding.dp > 1:
        recorded["dp"] = sharding.dp
    content = json_bytes(
        {
            "format_version": FORMAT_VERSION,
            "layout": sharding.layout.name,
            "tp": sharding.mesh.tp,
            "tp2": sharding.mesh.tp2,
            "dtype": sharding.dtype,
            "config": model.config.to_json(sharding.layout),
            "options": recorded,
            "optimizer": _optimizer_record(adam) if adam else None,
        }
    )
    limits.enforce(f"The size in bytes of {MANIFEST}, which holds the config,", len(content), limits.HEADER_BYTES)
    return content


def _optimizer_record(adam: AdamState) -> dict[str, object]:
    counts = sorted(set(adam.steps.values()))
    record: dict[str, object] = {"step": adam.step, "groups": list(adam.groups)}
    if len(counts) > 1 and not adam.is_mixed:  # recording them would pass a mixture off as sound
        record["uneven_steps"] = counts
    return record


def read_manifest(path: Path) -> Manifest:
    raw = read_json(path)
    version = raw.get("format_version")
    if version not in READABLE_VERSIONS:
        way_out = "Upgrade gptmap." if isinstance(version, int) else f"Remove it and pass {option('config')}."
        raise GptmapError(
            f"{path} has format version {version!r}, and this gptmap reads up to {FORMAT_VERSION}. {way_out}"
        )
    try:
        return _parse(raw, path)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise GptmapError(
            f"{path} is damaged ({error!r}).\nRestore it, or remove it and pass {option('config')}."
        ) from error


def _parse(raw: Mapping[str, Any], path: Path) -> Manifest:
    options = raw["options"]
    optimizer = raw["optimizer"] or {"step": 0, "groups": []}

    def size(key: str, value: object) -> int:
        return limits.check_size(f"{key} in {path}", value, limits.DIMENSION)

    tp = size("tp", raw["tp"])
    mesh = Mesh(tp, size("tp2", raw["tp2"]), size("attention_tp", options.get("attention_tp", tp)))
    config = parse_config(raw["config"], str(path), is_recorded=True)
    session_sizes = {**config.model_type.table.session_sizes, **config.sizes}
    graph = options.get("graph", CORRECTED)
    groups = [_hyperparameters(group) for group in optimizer["groups"]]
    if graph not in (CORRECTED, STOCK):
        raise ValueError(f"options.graph must be {CORRECTED} or {STOCK}")
    if len(groups) not in (0, 2):
        raise ValueError("optimizer.groups must hold two groups or none")
    return Manifest(
        path=path,
        config=config,
        layout=raw["layout"],
        mesh=mesh,
        dtype=raw["dtype"],
        sizes={name: size(key, options[key]) for name, key in SIZE_OPTIONS.items() if name in session_sizes},
        sequence_length=size("sequence_length", options["sequence_length"]) if "sequence_length" in options else None,
        dp=size("dp", options.get("dp", 1)),
        graph=graph,
        pad_rows=options.get("pad_rows"),
        has_optimizer=bool(raw["optimizer"]),
        step=int(optimizer["step"]),
        uneven_steps=frozenset(map(float, optimizer.get("uneven_steps", ()))),
        groups=groups,
    )


def _hyperparameters(group: Mapping[str, object]) -> dict[str, object]:
    shapes = {"betas": (2,)}
    return {key: np.asarray(value, float).reshape(shapes.get(key, ())).tolist() for key, value in group.items()}
