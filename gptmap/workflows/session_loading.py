"""Filling a live session, whose own variables say what form is wanted."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from gptmap.errors import GptmapError, warn
from gptmap.huggingface.regularising import Source
from gptmap.ipu.app_config import AppConfig, AppSettings
from gptmap.ipu.fitting import check_family, fit, settle_graph
from gptmap.ipu.session import WHERE, SessionVariables
from gptmap.ipu.sharding import STOCK, Sharding
from gptmap.ipu.splitting import for_graph, variable_steps
from gptmap.kinds import Graph, TorchLike, check_choice
from gptmap.model.config import ModelConfig
from gptmap.model.dims import ROOMY_SIZES
from gptmap.model.logical import Model, Origin
from gptmap.model.retargeting import retarget
from gptmap.model.rows import Role
from gptmap.running.steps import Step
from gptmap.tensors.matrix import Leaf
from gptmap.tensors.sampling import DEFAULT_SEED
from gptmap.workflows.checkpoint_plans import carry_training, check_requantize
from gptmap.workflows.hf_sources import is_fresh, model_for_ipu
from gptmap.workflows.popxl_sources import PopxlSource


class Loading(NamedTuple):
    steps: list[Step]
    origin: Origin


@dataclass(frozen=True)
class SessionLoader:
    """Each method gives the steps that fill the session, with every check made that can be made beforehand."""

    variables: SessionVariables
    graph: str | None = None
    pad_rows: str | None = None
    seed: int | None = None
    allow_mismatch: bool = False

    @property
    def found(self) -> Sharding:
        check_choice("graph", self.graph, get_args(Graph))
        return settle_graph(self.variables.found, self.graph, "graph", WHERE, recorded=None)

    def from_hugging_face(self, source: Source, optimizer: TorchLike | None) -> Loading:
        self._check_has_place_for(optimizer)
        check_family(self.found, source.config, WHERE)
        return self._steps(*self._fitted(model_for_ipu(source, self.found.layout, optimizer, self.allow_mismatch)))

    def as_configured(self, source: Source, application: AppConfig) -> Loading:
        """The application's config knows the exact vocabulary, which shapes do not."""
        check_family(self.found, source.config, WHERE)
        settings = application.settings(source.config.architecture, self.found.layout)
        settings.check_model(source.config)
        loader = self if self.seed is not None else replace(self, seed=settings.get("seed"))
        model, sharding = loader._fitted(model_for_ipu(source, self.found.layout, None, self.allow_mismatch))
        return self._steps(model, _checked_against(settings, sharding, model.config))

    def from_popxl(self, source: PopxlSource, optimizer: TorchLike | None, requantize: bool) -> Loading:
        self._check_has_place_for(optimizer)
        if optimizer is not None and not is_fresh(optimizer):
            raise GptmapError("A torch optimizer's state goes with a Hugging Face source. A checkpoint brings its own.")
        found = self.found
        source.check_config(self.allow_mismatch)
        check_family(found, source.known_config(), WHERE)
        stock_mesh = found.mesh if found.graph == STOCK else None
        model, old = source.read(optimizer is None and bool(found.moments), stock_mesh)
        if source.state.found.moments and not found.moments:
            warn("The session has no optimizer variables, so the checkpoint's optimizer state is not loaded.")
        model = carry_training(replace(model, training_files={}), found.layout, is_quantized=False)
        model, sharding = self._fitted(model if optimizer is None else model.with_fresh_adam())
        if old.quantization and old.variables() == sharding.variables():
            # Codes that have the session's form already go in as they are, at no further loss.
            variables = source.state.variables
            steps = [Step.plain(name, Leaf(variables[name]), spec) for name, spec in old.variables().items()]
            return Loading(steps, model.origin)
        check_requantize(old, requantize)
        return self._steps(model, sharding)

    def _check_has_place_for(self, optimizer: TorchLike | None) -> None:
        if optimizer is not None and not self.found.moments:
            raise GptmapError(
                "The session's state has no optimizer variables. Build it as NamedTensors(fwd=..., optim=...)."
            )

    def _fitted(self, model: Model) -> tuple[Model, Sharding]:
        """The model with the session's heads. The session keeps its own score head unless the model has one."""
        found = self.found if model.adam else replace(self.found, moments=None)
        keeps_own_head = found.layout.classifies and not model.config.classes
        classes = found.sizes.get("classes") if keeps_own_head else None
        model = retarget(model, found.layout, classes, DEFAULT_SEED if self.seed is None else self.seed)
        sharding = fit(found, self.variables.specs, model.config, WHERE)
        if keeps_own_head:
            body = (weight.key for weight in model.table if weight.role not in (Role.SCORE, Role.SCORE_BIAS))
            model = replace(model, weights={key: model.weights[key] for key in body})
        return model, sharding

    def _steps(self, model: Model, sharding: Sharding) -> Loading:
        model = for_graph(model, sharding)
        steps = variable_steps(model, sharding, self.pad_rows)
        model.run_checks()
        return Loading(steps, model.origin)


def _checked_against(settings: AppSettings, sharding: Sharding, config: ModelConfig) -> Sharding:
    settings.refuse(settings.misfits_of_form(sharding), "the session")
    sharding = sharding.resized(**{name: settings.get(name) for name in ROOMY_SIZES if name in settings.values})
    if sharding.sizes["vocab"] < config.vocab_size:
        settings.refuse({"vocab": config.vocab_size}, "the model with PAD, SEP and CLS")
    return sharding
