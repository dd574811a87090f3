"""Working out how to convert a model for a live session, whose variables decide the layout, degrees and dtype."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from gptmap.bridge.popxl_source import PopxlSource
from gptmap.bridge.preparation import carry_training, initial_model, is_fresh, model_for_ipu
from gptmap.errors import GptmapError, warn
from gptmap.execution.steps import Step
from gptmap.huggingface.configs import ModelDescription
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.ipu.app_config import AppConfig, AppSettings
from gptmap.ipu.probe import Probe
from gptmap.ipu.recognition import check_family, fit_to_model, resolve_graph
from gptmap.ipu.session import WHERE, Adaptation, SessionSpecs
from gptmap.ipu.sharding import STOCK, Sharding
from gptmap.ipu.split import check_requantize, for_graph, variable_steps
from gptmap.ipu.target import retarget
from gptmap.kinds import GraphName, PadRows, TorchLike, check_choice
from gptmap.model.config import ModelConfig
from gptmap.model.dims import EXTENSIBLE_SIZES
from gptmap.model.mismatches import ConfigMismatch, check_arithmetic, check_cache
from gptmap.model.table import Role
from gptmap.model.unsharded import Model
from gptmap.tensors.computed import DEFAULT_SEED


class SessionPlan(NamedTuple):
    """A model that has been checked against a session, with the instructions for computing each of its variables."""

    steps: list[Step]
    model: Model
    probe: Probe | None = None


@dataclass(frozen=True)
class SessionLoader:
    """Works out how to fill a live session, and makes every check that is possible before writing."""

    variables: SessionSpecs
    graph: str | None = None
    pad_rows: str | None = None
    seed: int | None = None
    allow_config_mismatch: bool = False
    allow_overflow: bool = False
    sequence_length: int | None = None
    application: AppConfig | None = None  # a drop-in has the application's config, which knows more than shapes do
    adaptation: Adaptation | None = None
    infers: bool = False  # the session is known not to train, so it has no use for an optimizer's state

    def __post_init__(self) -> None:
        check_choice("graph", self.graph, get_args(GraphName))
        check_choice("pad_rows", self.pad_rows, get_args(PadRows))

    @property
    def form(self) -> Sharding:
        return resolve_graph(self.variables.form, self.graph, "graph", WHERE, recorded=None)

    def from_hugging_face(self, source: HfStateDict, optimizer: TorchLike | None) -> SessionPlan:
        self._check_has_place_for(optimizer)
        check_family(self.form, source.config, WHERE)
        self._check_computes(source.config, source.config.mismatches(self.form.layout))
        return self._steps(*self._fitted(model_for_ipu(source, self.form.layout, optimizer)))

    def from_scratch(self, description: ModelDescription) -> SessionPlan:
        """Prepare to fill the session with random weights, as `init` makes them."""
        check_family(self.form, description.config, WHERE)
        self._check_computes(description.config, description.config.mismatches(self.form.layout))
        model = initial_model(description, self.form.layout, self._seed(description.config))
        return self._steps(*self._fitted(model))._replace(probe=None)

    def from_popxl(self, source: PopxlSource, optimizer: TorchLike | None, requantize: bool) -> SessionPlan:
        self._check_has_place_for(optimizer)
        if optimizer is not None and not is_fresh(optimizer):
            raise GptmapError("A torch optimizer's state goes with a Hugging Face source. A checkpoint brings its own.")
        form = self.form
        config = source.known_config()
        check_family(form, config, WHERE)
        source.check_possible()
        # The checkpoint may have been written for an adapted graph, which says nothing about this session's.
        self._check_computes(config, source.mismatches(form.layout))
        stock_mesh = form.mesh if form.graph == STOCK else None
        model, _ = source.read(optimizer is None and bool(form.moments), stock_mesh)
        if source.form.moments and not (form.moments or self.infers):
            warn("The session has no optimizer variables, so the checkpoint's optimizer state is not loaded.")
        model = carry_training(replace(model, training_files={}), form.layout, is_quantized=False)
        model, sharding, keeps_own_head = self._fitted(model if optimizer is None else model.with_fresh_adam())
        check_requantize(model, sharding, requantize)
        return self._steps(model, sharding, keeps_own_head)

    def _settings(self, config: ModelConfig) -> AppSettings | None:
        return self.application.settings(config.model_type, self.form.layout) if self.application else None

    def _check_computes(self, config: ModelConfig, mismatches: list[ConfigMismatch]) -> None:
        settings = self._settings(config)
        length = self.sequence_length
        if settings:
            settings.check_model(config)
            check_cache(settings.get("use_cache"), self.form.dtype)
            length = settings.get("sequence_length", length)
        mismatches = [*mismatches, *config.length_mismatches(length, self.form.dtype)]
        check_arithmetic(
            self.adaptation(config, mismatches) if self.adaptation else mismatches, self.allow_config_mismatch
        )

    def _check_has_place_for(self, optimizer: TorchLike | None) -> None:
        if optimizer is not None and not self.form.moments:
            raise GptmapError(
                "The session's state has no optimizer variables. Build it as NamedTensors(fwd=..., optim=...)."
            )

    def _seed(self, config: ModelConfig) -> int:
        settings = self._settings(config)
        seed = settings.get("seed") if settings and self.seed is None else self.seed
        return DEFAULT_SEED if seed is None else seed

    def _fitted(self, model: Model) -> tuple[Model, Sharding, bool]:
        """Convert the model to the session's layout, and check that it has the session's sizes.

        Return the model, its sharding, and whether the session keeps its own score head.
        """
        form = self.form if model.adam else replace(self.form, moments=None)
        keeps_own_head = form.layout.classifies and not model.config.classes
        classes = form.sizes.get("classes") if keeps_own_head else None
        model = retarget(model, form.layout, classes, self._seed(model.config))
        sharding = fit_to_model(form, self.variables.specs, model.config, WHERE)
        if settings := self._settings(model.config):
            sharding = checked_against(settings, sharding, model.config)
        return model, sharding, keeps_own_head

    def _steps(self, model: Model, sharding: Sharding, keeps_own_head: bool) -> SessionPlan:
        written = model
        if keeps_own_head:
            body = (weight.key for weight in model.table if weight.role not in (Role.SCORE, Role.SCORE_BIAS))
            written = replace(model, weights={key: model.weights[key] for key in body})
        probe = Probe.before_writing(written, sharding.dtype, self._settings(model.config), self.allow_overflow)
        written = for_graph(written, sharding)
        steps = variable_steps(written, sharding, self.pad_rows)
        written.run_checks()
        return SessionPlan(steps, model, probe)


def checked_against(settings: AppSettings, sharding: Sharding, config: ModelConfig) -> Sharding:
    """Check that a session's degrees, dtype and sizes agree with the application's config.

    Return the sharding with the config's vocabulary size and maximum length, which the padded shapes do not show.
    """
    settings.refuse(settings.misfits_of_form(sharding), "the session")
    sharding = sharding.resized(**{name: settings.get(name) for name in EXTENSIBLE_SIZES if name in settings.values})
    if sharding.sizes["vocab"] < config.vocab_size:
        settings.refuse({"vocab": config.vocab_size}, "the model with PAD, SEP and CLS")
    return sharding
