"""What a path or a Hub id holds, from headers alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

from gptmap.api.sources import PopxlSource, is_popxl
from gptmap.errors import os_errors
from gptmap.formats.documents import read_json
from gptmap.huggingface.reader import check_keys
from gptmap.huggingface.source import open_source
from gptmap.huggingface.table import hf_shapes
from gptmap.ipu.checkpoint import SESSION_INFO, optimizer_step
from gptmap.ipu.fitting import compare, describe
from gptmap.ipu.reader import State
from gptmap.ipu.sharding import Sharding, fitting_degrees
from gptmap.model.config import ModelConfig
from gptmap.model.geometry import Mesh
from gptmap.model.table import Layout, Task
from gptmap.report import Report


@dataclass(frozen=True)
class Inspection:
    """None stands for what does not apply, or is not recorded."""

    kind: str  # "popxl" or "huggingface"
    architecture: str
    layout: str  # for a Hugging Face model, the default one
    dtype: str
    layers: int
    hidden_size: int
    heads: int | None
    vocab_size: int | None
    parameters: int | None
    bytes: int
    has_optimizer: bool
    tp: int | None = None
    tp2: int | None = None
    steps: int | None = None
    quantize_group: int | None = None
    quantize_dim: int | None = None
    bytes_per_ipu: dict[int, int] = field(default_factory=dict)  # of float16 weights, at each degree that fits


@os_errors()
def inspect(
    path_or_id: Any,
    *,
    config: Any = None,
    revision: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
) -> Inspection:
    """Describe a Hugging Face model, a PopXL checkpoint or a live session. Names and shapes are checked."""
    if is_popxl(path_or_id):
        return _inspect_popxl(PopxlSource(path_or_id, config, from_tp, from_tp2))
    source = open_source(path_or_id, config, revision, headers_only=True)
    model, layout = source.config, source.config.default_layout
    check_keys(source, model.architecture.layout_for(Task.CLASSIFICATION if model.classes else Task.BARE))
    tensors = {tensor.name: tensor for tensor in source.tensors.values()}.values()
    sizes = model.with_new_tokens().sizes if layout.task is Task.CLASSIFICATION else model.sizes
    return Inspection(
        kind="huggingface",
        architecture=model.architecture.model_type,
        layout=layout.name,
        dtype=", ".join(sorted({tensor.dtype for tensor in tensors})),
        layers=sizes.layers,
        hidden_size=sizes.hidden,
        heads=model.heads,
        vocab_size=model.sizes.vocab,
        parameters=_parameters(model, layout),
        bytes=sum(tensor.nbytes for tensor in tensors),
        has_optimizer=source.has_optimizer,
        bytes_per_ipu={
            tp: Sharding(model.architecture, layout, Mesh(tp), "float16", sizes).bytes_per_ipu()
            for tp in fitting_degrees(model.heads, sizes)
        },
    )


def _inspect_popxl(source: PopxlSource) -> Inspection:
    state, config = source.open()
    if config:
        config, sharding = state.fit(config, with_optimizer=False)
    else:
        sharding, report = replace(state.found, moments=None), Report()
        compare(sharding, state.variables, report)
        report.raise_any(f"{state.where} is not a whole {describe(sharding)}.")
    quantization = sharding.quantization
    return Inspection(
        kind="popxl",
        architecture=sharding.architecture.model_type,
        layout=sharding.layout.name,
        dtype=sharding.dtype,
        layers=sharding.sizes.layers,
        hidden_size=sharding.sizes.hidden,
        heads=config.heads if config else None,
        vocab_size=config.sizes.vocab if config else None,
        parameters=_parameters(config, sharding.layout) if config else None,
        bytes=sum(variable.nbytes for variable in state.variables.values()),
        has_optimizer=bool(state.found.moments),
        tp=sharding.mesh.tp,
        tp2=sharding.mesh.tp2 if sharding.layout.two_dimensional else None,
        steps=_steps(state),
        quantize_group=quantization.group if quantization else None,
        quantize_dim=quantization.dim if quantization else None,
    )


def _steps(state: State) -> int | None:
    info = read_json(state.training_files[SESSION_INFO]) if SESSION_INFO in state.training_files else {}
    counts = (info.get("steps"), optimizer_step(state.variables))
    return max((int(n) for n in counts if isinstance(n, (int, float)) and math.isfinite(n)), default=None)


def _parameters(config: ModelConfig, layout: Layout) -> int:
    return sum(map(math.prod, hf_shapes(config, layout).values()))
