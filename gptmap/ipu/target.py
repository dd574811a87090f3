"""The form that the user asks a PopXL checkpoint to have. In all of these, None stands for what was not chosen."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar, get_args

from gptmap import limits
from gptmap.errors import GptmapError, warn
from gptmap.ipu.app_config import AppConfig
from gptmap.ipu.feasibility import check_feasible, unbuildable_vocab
from gptmap.ipu.manifest import Manifest
from gptmap.ipu.memmap import mapped_layouts
from gptmap.ipu.quantization import Quantization
from gptmap.ipu.sharding import STOCK, Sharding
from gptmap.kinds import Graph, check_choice
from gptmap.model.config import ModelConfig
from gptmap.model.dims import Axis, Mesh, Sizes
from gptmap.model.layout import Layout
from gptmap.spelling import option

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Choices = TypeVar("Choices", bound="DataclassInstance")


def or_else(choices: Choices, **fallbacks: object) -> Choices:
    """Fill what was not chosen."""
    return replace(choices, **{name: value for name, value in fallbacks.items() if getattr(choices, name) is None})


def _size(name: str, value: int | None, default: int, limit: int = limits.DIMENSION) -> int:
    return default if value is None else limits.check_size(option(name), value, limit)


@dataclass(frozen=True)
class Degrees:
    tp: int | None = None
    tp2: int | None = None
    attention_tp: int | None = None
    dp: int | None = None

    def mesh(self) -> Mesh:
        if self.tp is None:
            raise GptmapError(
                f"Give the tensor-parallel degree with {option('tp')}, "
                f"or a preset with {option('app_config')} and {option('preset')}."
            )
        tp = _size("tp", self.tp, 1)
        return Mesh(tp, _size("tp2", self.tp2, 1, limits.HEADS), _size("attention_tp", self.attention_tp, tp))


@dataclass(frozen=True)
class FourBit:
    group: int | None = None
    dim: int | None = None

    def quantization(self) -> Quantization | None:
        if self.dim not in (None, -1, 0, 1):
            raise GptmapError(f"{option('quantize_dim')} is {self.dim}; it must be -1 or 0.")
        if self.group is None and self.dim is not None:
            raise GptmapError(f"{option('quantize_dim')} needs {option('quantize_group')}.")
        if not self.group:
            return None
        return Quantization(_size("quantize_group", self.group, 0), 0 if self.dim == 0 else -1)


@dataclass(frozen=True)
class Filling:
    """The values that the model does not bring."""

    pad_rows: str | None = None
    seed: int | None = None
    classes: int | None = None


@dataclass(frozen=True)
class Room:
    """Sizes of the session."""

    vocab: int | None = None
    positions: int | None = None
    sequence_length: int | None = None

    def sizes(self, config: ModelConfig) -> Sizes:
        architecture = config.architecture
        sizes = {**architecture.table.session_sizes, **config.sizes}
        sizes["vocab"] = max(sizes["vocab"], _size("vocab_size", self.vocab or None, 0))
        if "positions" in sizes:
            sizes["positions"] = max(sizes["positions"], _size("positions", self.positions or None, 0))
        if self.sequence_length is not None:
            if "sequence_length" not in sizes:
                raise GptmapError(
                    f"No {architecture.title} variable depends on {option('sequence_length')}. Leave it out."
                )
            sizes["sequence_length"] = _size("sequence_length", self.sequence_length, 0)
        return sizes


@dataclass(frozen=True)
class Target:
    degrees: Degrees
    layout: str | None = None
    dtype: str | None = None
    graph: str | None = None
    memmap: bool = False
    four_bit: FourBit = FourBit()
    filling: Filling = Filling()
    room: Room = Room()
    preset: AppConfig | None = None

    def choose_layout(self, config: ModelConfig, default: Layout) -> Layout:
        architecture = config.architecture
        layout = architecture.layout_named(self.layout or self._implied_layout(config, default).name)
        if self.memmap and not layout.mapped_file:
            names = " or ".join(entry.name for entry in mapped_layouts().values())
            raise GptmapError(
                f"{option('memmap', True)} needs {names}: the application of {layout.name} maps no files."
            )
        return layout

    def _implied_layout(self, config: ModelConfig, default: Layout) -> Layout:
        architecture, preset = config.architecture, self.preset
        wants_two_degrees = self.memmap or self.degrees.tp2 not in (None, 1) or (preset and preset.is_two_dimensional)
        if wants_two_degrees:
            return next((entry for entry in (default, *architecture.table.layouts) if entry.two_dimensional), default)
        task_of = architecture.application_for(two_dimensional=False).task_of
        task = task_of(preset.facts, config) if preset and task_of else None
        return architecture.layout_for(task) if task else default

    def with_preset(self, config: ModelConfig, layout: Layout) -> Target:
        """Fill what the options left open from the application's preset, and check the model against that."""
        if not self.preset:
            return self
        settings = self.preset.settings(config.architecture, layout)
        settings.check_model(config)
        get, labelled = settings.get, config.labelled_classes
        if layout.classifies and self.filling.classes is None and labelled not in (None, get("classes", labelled)):
            settings.refuse({"classes": labelled}, "the model")
        tp2 = get("tp2") if layout.two_dimensional else None
        return replace(
            or_else(self, dtype=get("dtype")),
            degrees=or_else(self.degrees, tp=get("tp"), tp2=tp2, attention_tp=get("attention_tp"), dp=get("dp")),
            four_bit=or_else(self.four_bit, group=get("quantize_group"), dim=get("quantize_dim")),
            filling=or_else(self.filling, seed=get("seed"), classes=get("classes") if layout.classifies else None),
            room=or_else(
                self.room, vocab=get("vocab"), positions=get("positions"), sequence_length=get("sequence_length")
            ),
        )

    def inheriting(self, old: Sharding, layout: Layout, manifest: Manifest | None) -> Target:
        """Fill what is still open from the checkpoint that is resharded."""
        known_dp = old.dp if old.shows_dp or old.dp > 1 else None
        degrees = or_else(self.degrees, dp=known_dp, tp2=old.mesh.tp2 if layout.two_dimensional else None)
        if degrees.tp is None:
            has_own_degree = old.mesh.attention_tp != old.mesh.tp
            degrees = or_else(degrees, tp=old.mesh.tp, attention_tp=old.mesh.attention_tp if has_own_degree else None)
        room, four_bit = or_else(self.room, sequence_length=old.sizes.get("sequence_length")), self.four_bit
        if manifest:  # only it knows a larger session's exact sizes
            room = or_else(room, vocab=manifest.sizes["vocab"], positions=manifest.sizes.get("positions"))
        if old.quantization:
            four_bit = or_else(four_bit, group=old.quantization.group, dim=old.quantization.dim)
        filling = or_else(self.filling, pad_rows=manifest.pad_rows if manifest else None)
        inherited = or_else(self, dtype=old.dtype, graph=old.graph)
        return replace(inherited, degrees=degrees, room=room, four_bit=four_bit, filling=filling)

    def sharding(self, config: ModelConfig, layout: Layout, moments: tuple[str, str] | None) -> Sharding:
        architecture = config.architecture
        check_choice("graph", self.graph, get_args(Graph))
        if self.degrees.attention_tp is not None and not architecture.table.has_axis(Axis.ATTENTION):
            raise GptmapError(
                f"The {architecture.title} graph has no attention degree. Leave out {option('attention_tp')}."
            )
        sharding = Sharding(
            architecture,
            layout,
            self.degrees.mesh(),
            dtype=self.dtype or "float16",
            sizes=self.room.sizes(config),
            quantization=self.four_bit.quantization(),
            moments=moments,
            dp=_size("dp", self.degrees.dp, 1, limits.REPLICAS),
            graph=(self.graph or STOCK) if layout.stock_graph else None,
        )
        check_feasible(sharding)
        return sharding

    def warn_of_vocab(self, sharding: Sharding) -> None:
        """A graph that cuts its logits off hides the padding, so there only a preset's size needs a warning."""
        obstacle = unbuildable_vocab(sharding)
        if obstacle and (self.preset or not sharding.layout.cuts_logits):
            warn(obstacle)

    def check_mappable(self, sharding: Sharding, has_trained_moments: bool) -> None:
        """A session maps files without checking their length, so no size that shapes them may be assumed."""
        if not self.memmap:
            return
        unchecked = f"A session maps the files of {option('memmap', True)} without checking their length, and"
        if "sequence_length" in sharding.sizes and self.room.sequence_length is None:
            raise GptmapError(
                f"{unchecked} some depend on its sequence length.\nGive that with {option('sequence_length')}, "
                "or with a preset."
            )
        if has_trained_moments and sharding.shows_dp and self.degrees.dp is None:
            raise GptmapError(
                f"{unchecked} some moments have a copy for each data-parallel replica.\nGive the run's "
                f"execution.data_parallel with {option('dp')}, or with a preset."
            )
