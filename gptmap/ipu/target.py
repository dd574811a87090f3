"""The options with which the user describes the PopXL checkpoint that is to be written."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, get_args

from gptmap import limits
from gptmap.classifier import for_task_of
from gptmap.errors import GptmapError, command, option, warn
from gptmap.ipu.app_config import AppConfig, AppSettings
from gptmap.ipu.sharding import STOCK, Quantization, Sharding, check_feasible, mapped_layouts, unbuildable_vocab
from gptmap.ipu.state import State
from gptmap.kinds import GraphName, PadRows, check_choice, dtype_name
from gptmap.model.config import ModelConfig, ModelType
from gptmap.model.dims import Axis, Mesh, Sizes
from gptmap.model.mismatches import check_cache
from gptmap.model.table import Layout
from gptmap.model.unsharded import Model
from gptmap.report import Report
from gptmap.tensors.computed import DEFAULT_SEED, check_seed

SIZE_LIMITS = {
    **dict.fromkeys(("tp", "attention_tp", "sequence_length", "vocab_size", "positions"), limits.DIMENSION),
    **{"tp2": limits.HEADS, "dp": limits.REPLICAS, "classes": limits.CLASSES, "quantize_group": limits.DIMENSION},
}
MAY_BE_ZERO = ("vocab_size", "positions", "quantize_group")


@dataclass
class Target:
    """The requested form of a checkpoint. Each field is the public option of the same name, or None if not given."""

    tp: int | None = None
    tp2: int | None = None
    attention_tp: int | None = None
    dp: int | None = None
    layout: str | None = None
    graph: str | None = None
    dtype: str | None = None
    sequence_length: int | None = None
    vocab_size: int | None = None
    positions: int | None = None
    pad_rows: str | None = None
    seed: int | None = None
    classes: int | None = None
    quantize_group: int | None = None
    quantize_dim: int | None = None
    memmap: bool = False
    patched_script: bool = False
    allow_config_mismatch: bool = False
    allow_overflow: bool = False
    app_preset: AppConfig | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.dtype = dtype_name(self.dtype)
        check_choice("graph", self.graph, get_args(GraphName))
        check_choice("pad_rows", self.pad_rows, get_args(PadRows))
        if self.quantize_dim not in (None, -1, 0, 1):
            raise GptmapError(f"{option('quantize_dim')} is {self.quantize_dim}; it must be -1 or 0.")
        for name, limit in SIZE_LIMITS.items():
            size = getattr(self, name)
            if size or (size is not None and name not in MAY_BE_ZERO):
                setattr(self, name, limits.check_size(option(name), size, limit))

    def or_else(self, **fallbacks: Any) -> Target:
        """Return a copy in which each option that is None takes its value from the keyword arguments."""
        return replace(self, **{name: value for name, value in fallbacks.items() if getattr(self, name) is None})

    def choose_layout(self, config: ModelConfig, default: Layout) -> Layout:
        layout = config.model_type.layout_named(self.layout or self._implied_layout(config, default).name)
        if self.memmap and not layout.mapped_file:
            names = " or ".join(dict.fromkeys(entry.name for entry in mapped_layouts().values()))
            raise GptmapError(
                f"{option('memmap', True)} needs {names}: the application of {layout.name} maps no files."
            )
        return layout

    def _implied_layout(self, config: ModelConfig, default: Layout) -> Layout:
        model_type = config.model_type
        preset = self.app_preset
        layouts = model_type.table.layouts
        if self.memmap or self.tp2 not in (None, 1) or (preset and preset.is_two_dimensional):
            candidates = layouts if preset else (default, *layouts)
            return next((entry for entry in candidates if entry.two_dimensional), default)
        if preset is None:
            return default
        task_of = model_type.application.schema_for(two_dimensional=False).task_of
        return model_type.layout_for(task_of(preset.facts(config))) if task_of else layouts[0]

    def hides_weights_behind_optimizer(self, layout: Layout) -> bool:
        """Whether the preset is for an inference script that would load no weights if optimizer state were present.

        With optimizer state, every weight's name starts with `fwd.`, which such a script does not expect.
        """
        preset = self.app_preset
        return bool(preset and not (preset.trains or layout.fwd or layout.two_dimensional))

    def with_preset(self, config: ModelConfig, layout: Layout) -> Target:
        """Fill the options that were not given from the application's preset, and check the model against it."""
        if not self.app_preset:
            return self
        settings = self.app_preset.settings(config.model_type, layout)
        settings.check_model(config)
        labelled = config.labelled_classes
        if layout.classifies and self.classes is None and labelled not in (None, settings.get("classes", labelled)):
            settings.refuse({"classes": labelled}, "the model")
        given = {name: value for name, value in settings.values.items() if hasattr(self, name)}
        given["vocab_size"] = settings.get("vocab")
        if not takes_sequence_length(config.model_type):
            given.pop("sequence_length", None)
        if not layout.two_dimensional:
            given.pop("tp2", None)
        if not layout.classifies:
            given.pop("classes", None)
        check_cache(settings.get("use_cache"), self.dtype or settings.get("dtype"))
        return self.or_else(**given)

    def preset_settings(self, model: Model) -> AppSettings | None:
        """Return the preset's settings for this model's application, or None if no preset was named."""
        return self.app_preset.settings(model.config.model_type, model.layout) if self.app_preset else None

    def inheriting(self, state: State, config: ModelConfig, layout: Layout) -> Target:
        """Fill the options that are still unset from the checkpoint that is being resharded."""
        old = state.form
        manifest = state.manifest
        mesh = state.form.mesh
        kept: dict[str, object] = {"tp": mesh.tp, "dtype": old.dtype, "graph": old.graph}
        if takes_sequence_length(config.model_type):
            kept["sequence_length"] = state.sequence_length
        if layout.two_dimensional:
            kept["tp2"] = mesh.tp2
        if self.tp is None and mesh.attention_tp != mesh.tp:
            kept["attention_tp"] = mesh.attention_tp
        if old.shows_dp or old.dp > 1:
            kept["dp"] = old.dp
        if old.quantization:
            kept.update(quantize_group=old.quantization.group, quantize_dim=old.quantization.dim)
        if manifest:  # only it knows a larger session's exact sizes
            kept.update(vocab_size=manifest.sizes["vocab"], positions=manifest.sizes.get("positions"))
            kept["pad_rows"] = manifest.pad_rows
        if manifest and self.memmap and not state.is_mapped_folder:
            # gptmap may have assumed these, and mapped files must rest on no assumption.
            defaults = {**old.model_type.table.session_sizes, "dp": 1}
            kept = {name: value for name, value in kept.items() if value != defaults.get(name)}
        target = self.or_else(**kept)
        accepted = manifest and (manifest.sequence_length, old.dtype, manifest.config.window)
        is_as_accepted = accepted == (target.sequence_length, target.dtype, config.window)
        return replace(target, allow_config_mismatch=True) if is_as_accepted else target

    def mesh(self) -> Mesh:
        if self.tp is None:
            raise GptmapError(
                f"Give the tensor-parallel degree with {option('tp')}, "
                f"or a preset with {option('app_config')} and {option('preset')}."
            )
        return Mesh.of(self.tp, self.tp2 or 1, self.attention_tp)

    def sharding(self, config: ModelConfig, layout: Layout, moments: tuple[str, str] | None) -> Sharding:
        model_type = config.model_type
        if self.attention_tp is not None and not model_type.table.has_axis(Axis.ATTENTION):
            raise GptmapError(
                f"The {model_type.title} graph has no attention degree. Leave out {option('attention_tp')}."
            )
        sharding = Sharding(
            model_type,
            layout,
            self.mesh(),
            dtype=self.dtype or "float16",
            sizes=self._session_sizes(config),
            quantization=self._quantization(),
            moments=moments,
            dp=self.dp or 1,
            graph=(self.graph or STOCK) if layout.has_two_graphs else None,
        )
        check_feasible(sharding)
        return sharding

    def _session_sizes(self, config: ModelConfig) -> Sizes:
        sizes = {**config.model_type.table.session_sizes, **config.sizes}
        sizes["vocab"] = max(sizes["vocab"], self.vocab_size or 0)
        if "positions" in sizes:
            sizes["positions"] = max(sizes["positions"], self.positions or 0)
        if self.sequence_length is not None:
            if not takes_sequence_length(config.model_type):
                raise GptmapError(
                    f"No {config.model_type.title} variable depends on {option('sequence_length')}. Leave it out."
                )
            if "sequence_length" in sizes:
                sizes["sequence_length"] = self.sequence_length
        return sizes

    def _quantization(self) -> Quantization | None:
        if self.quantize_group is None and self.quantize_dim is not None:
            raise GptmapError(f"{option('quantize_dim')} needs {option('quantize_group')}.")
        return Quantization(self.quantize_group, 0 if self.quantize_dim == 0 else -1) if self.quantize_group else None

    def warn_of_vocab(self, sharding: Sharding) -> None:
        """Warn if the application needs a larger vocab_size than the model's in order to build its graph."""
        obstacle = unbuildable_vocab(sharding)
        if obstacle and (self.app_preset or not sharding.layout.truncates_logits):
            warn(obstacle)

    def check_mappable(self, sharding: Sharding, has_trained_moments: bool) -> None:
        """Require `sequence_length` or `dp` if the sizes of memory-mapped files depend on them.

        A session never checks those sizes, so a wrong guess would go unnoticed.
        """
        if not self.memmap:
            return
        unchecked = f"A session maps the files of {option('memmap', True)} without checking their length, and"
        if "sequence_length" in sharding.sizes and self.sequence_length is None:
            raise GptmapError(
                f"{unchecked} some depend on its sequence length.\nGive that with {option('sequence_length')}, "
                "or with a preset."
            )
        if has_trained_moments and sharding.shows_dp and self.dp is None:
            raise GptmapError(
                f"{unchecked} some moments have a copy for each data-parallel replica.\nGive the run's "
                f"execution.data_parallel with {option('dp')}, or with a preset."
            )


def takes_sequence_length(model_type: ModelType) -> bool:
    """Whether this family needs the sequence length, either for a variable's shape or to check its rotary embedding."""
    return model_type.application.is_rotary or "sequence_length" in model_type.table.session_sizes


def retarget(model: Model, layout: Layout, classes: int | None = None, seed: int = DEFAULT_SEED) -> Model:
    """Give the model the head that this layout needs. `classes` and `seed` are used for a new score head."""
    check_seed(seed)
    model = for_task_of(model, layout, classes, seed)
    table = replace(model, layout=layout).table
    absent = [name for weight in table if weight.key not in model.weights for name in weight.hf]
    Report(missing=absent).raise_any(f"{model.layout.name} lacks the head that {layout.name} needs.")
    return replace(model, layout=layout, weights={weight.key: model.weights[weight.key] for weight in table})


def check_scripts_load(model: Model, target: Target, without_state: str) -> None:
    """Refuse to write optimizer state if the application's published scripts would then load no weights.

    With optimizer state, each weight's name starts with `fwd.`, and those scripts silently skip such names.
    """
    model_type = model.config.model_type
    is_hidden = model_type.application.training and not model_type.application.training.optimizer_in_state
    if model.adam and is_hidden and not (target.patched_script or target.memmap):
        raise GptmapError(
            f"The published {model_type.title} scripts leave the optimizer out of session.state, so they would load "
            "no weight from this checkpoint, and train on.\nPatch the script to build its state as "
            "NamedTensors(fwd=..., optim=...), as docs/sessions.md shows, and say so with "
            f"{option('patched_script', True)}. Or go {without_state}. {command('launch')} needs neither."
        )
