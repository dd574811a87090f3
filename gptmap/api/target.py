"""The form that the user asks a PopXL checkpoint to have."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gptmap import limits
from gptmap.engine.retarget import retarget
from gptmap.errors import GptmapError, warn
from gptmap.ipu.application import Application
from gptmap.ipu.checkpoint import plan_checkpoint
from gptmap.ipu.fitting import describe
from gptmap.ipu.quantization import Quantization
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.writer import check_qkv_bias
from gptmap.model import find_layout
from gptmap.model.config import ModelConfig, check_size
from gptmap.model.geometry import Mesh
from gptmap.model.logical import Model
from gptmap.model.table import Layout, Task
from gptmap.running.output import Planned
from gptmap.tensors.sampling import DEFAULT_SEED


@dataclass(frozen=True)
class Target:
    """None stands for what was not chosen."""

    tp: int | None
    tp2: int | None = None
    layout: str | None = None
    dtype: str | None = None
    pad_rows: str | None = None
    seed: int | None = None
    classes: int | None = None
    quantize_group: int | None = None
    quantize_dim: int | None = None
    memmap: bool = False
    application: Application | None = None
    vocab: int | None = None  # the session's, where it is larger than the model's
    positions: int | None = None

    def or_else(self, **fallbacks: Any) -> Target:
        return replace(self, **{name: value for name, value in fallbacks.items() if getattr(self, name) is None})

    def choose_layout(self, config: ModelConfig, default: Layout) -> Layout:
        architecture, application = config.architecture, self.application
        is_2d = self.memmap or (self.tp2 or 1) > 1 or (application and application.is_two_dimensional)
        implied = next((layout for layout in architecture.layouts if layout.two_dimensional and is_2d), default)
        layout = find_layout(architecture, self.layout or implied.name)
        if self.memmap and not layout.two_dimensional:
            raise GptmapError(
                f"Only the 2D application maps files: --memmap needs gpt2-pretraining-2d, not {layout.name}."
            )
        return layout

    def with_preset(self, config: ModelConfig, layout: Layout) -> Target:
        """Fill what the flags left open from the application's preset, and check the model against that."""
        if not self.application:
            return self
        application = self.application.with_defaults(config.architecture.model_type, layout)
        application.check_model(config)
        get = application.fields.get
        return self.or_else(
            tp=application.degree(layout),
            tp2=get("tp2") if layout.two_dimensional else None,
            classes=get("classes") if layout.task is Task.CLASSIFICATION else None,
            **{name: get(name) for name in ("dtype", "seed", "vocab", "positions", "quantize_group", "quantize_dim")},
        )

    def sharding(self, config: ModelConfig, layout: Layout, moments: tuple[str, str] | None) -> Sharding:
        if self.tp is None:
            raise GptmapError("Give the tensor-parallel degree with --tp, or a preset with --app-config and --preset.")
        tp2 = 1 if self.tp2 is None else check_size("--tp2", self.tp2, limits.HEADS)
        mesh = Mesh(check_size("--tp", self.tp, limits.DIMENSION), tp2)
        sizes = config.sizes
        sizes = sizes._replace(
            vocab=max(sizes.vocab, self.vocab or 0), positions=max(sizes.positions, self.positions or 0)
        )
        dtype = self.dtype or "float16"
        sharding = Sharding(config.architecture, layout, mesh, dtype, sizes, self._quantization(), moments)
        sharding.check(config.heads)
        return sharding

    def plan(self, model: Model, layout: Layout) -> Planned:
        seed = DEFAULT_SEED if self.seed is None else self.seed
        model = retarget(model, layout, self.classes, seed)
        sharding = self.sharding(model.config, layout, model.adam.dtypes if model.adam else None)
        plan = plan_checkpoint(model, sharding, {"pad_rows": self.pad_rows, "seed": seed, "memmap": self.memmap})
        model = replace(model, checks=(*model.checks, partial(check_qkv_bias, model, sharding)))
        return Planned(model, plan, summary(sharding))

    def _quantization(self) -> Quantization | None:
        if self.quantize_dim not in (None, -1, 0, 1):
            raise GptmapError(f"--quantize-dim is {self.quantize_dim}; it must be -1 or 0.")
        if not self.quantize_group:
            if self.quantize_group is None and self.quantize_dim is not None:
                raise GptmapError("--quantize-dim needs --quantize-group.")
            return None
        group = check_size("--quantize-group", self.quantize_group, limits.DIMENSION)
        return Quantization(group, 0 if self.quantize_dim == 0 else -1)


def summary(sharding: Sharding) -> str:
    parts = [describe(sharding), sharding.dtype]
    if sharding.quantization:
        parts.append(f"4-bit in groups of {sharding.quantization.group}")
    return ", ".join(parts + ["with optimizer state"] * bool(sharding.moments))


def warn_of_hidden_optimizer(model: Model) -> None:
    architecture = model.config.architecture
    if model.adam and not architecture.optimizer_in_state:
        warn(
            f"The stock {architecture.title} scripts leave the optimizer out of session.state, and would load nothing "
            "from this checkpoint. Build the state as NamedTensors(fwd=..., optim=...) first."
        )
