"""Filling a live session, whose own variables say what form is wanted."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, cast, get_args

from gptmap import limits
from gptmap.api.init import initial_model
from gptmap.api.inputs import at_step
from gptmap.api.popxl_source import PopxlLike, PopxlSource, input_options, open_popxl, remember
from gptmap.api.reshard import carry_training
from gptmap.api.to_ipu import is_fresh, model_for_ipu
from gptmap.errors import GptmapError, option, os_errors, warn
from gptmap.execution.steps import Step
from gptmap.huggingface.configs import FoundConfig
from gptmap.huggingface.source import SourceOptions, open_source
from gptmap.huggingface.state_dict import HfStateDict
from gptmap.ipu.app_config import AppConfig, AppSettings
from gptmap.ipu.checkpoint import is_popxl
from gptmap.ipu.probe import Probe
from gptmap.ipu.recognition import check_family, fit_to_model, settle_graph
from gptmap.ipu.session import WHERE, Adaptation, Session, SessionForm, SessionVariables, adaptation_of, known_length
from gptmap.ipu.sharding import STOCK, Sharding
from gptmap.ipu.split import check_requantize, for_graph, variable_steps
from gptmap.ipu.target import retarget
from gptmap.kinds import (
    ConfigLike,
    Globs,
    GraphName,
    PadRows,
    PathLike,
    StepChoice,
    TorchLike,
    check_choice,
    options_of,
)
from gptmap.model.config import ModelConfig
from gptmap.model.dims import ROOMY_SIZES
from gptmap.model.logical import Model
from gptmap.model.mismatches import ConfigMismatch, check_arithmetic, check_cache
from gptmap.model.table import Role
from gptmap.tensors.computed import DEFAULT_SEED


@os_errors()
def load_into(
    session: Session,
    source: TorchLike | Session,
    *,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    optimizer: TorchLike | None = None,
    step: StepChoice | None = None,
    graph: GraphName | None = None,
    sequence_length: int | None = None,
    pad_rows: PadRows | None = None,
    seed: int = DEFAULT_SEED,
    requantize: bool = False,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    from_graph: GraphName | None = None,
    salvage: bool = False,
    allow_config_mismatch: bool = False,
    allow_overflow: bool = False,
    jobs: int | None = None,
) -> None:
    """Write a model into a session, in the session's own layout, degrees and dtype.

    Names, shapes and values are checked first. The session is then fetched, and written once, with one variable in
    memory at a time. It keeps its score head unless the source has one, and its optimizer state unless one is given.

    Args:
        session: A `TaskSession` or a `HostSession`.
        source: A Hub id, a folder, a weights file, an adapter, a transformers model, or a state dict with `config`. It
            may also be a PopXL checkpoint or session of any degree.
        config: The model's config, where the source has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: Take the model whose tensors lie under this name, out of several.
        ignore: Globs of tensors to drop, such as a value head's.
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        optimizer: "fresh" for zero state, or a torch optimizer, its state dict, its file or a Trainer's checkpoint
            folder. A PopXL source brings its own.
        step: Of a folder that holds several checkpoints, take the one of this step, or the "latest".
        graph: Which two-dimensional graph the session runs, where its variables do not show that.
        sequence_length: The session's. A model with a sliding window needs it, since the variables do not show it.
        pad_rows: Fill all padding tokens with the "mean" or with "zero". Default: the mean, in the weight that gives
            the logits.
        seed: Seeds a classifier's new tokens.
        requantize: Accept the loss of decoding 4-bit weights that do not have the session's form.
        from_tp: The degree of headerless files that come without gptmap.json.
        from_tp2: Their second degree.
        from_graph: Which two-dimensional graph a PopXL source is for, where nothing in it shows that.
        salvage: Take a checkpoint that is stale, mixed or larger than its config, which is otherwise refused.
        allow_config_mismatch: Accept a config that only an adapted graph computes.
        allow_overflow: Do not check that the activations fit float16.
        jobs: How many threads to use. Default: one for each core, up to 16.

    Raises:
        MismatchError: The source's tensors or the session's variables are not those that the config describes.
        GptmapError: The input or an option is wrong. The session is then as it was, unless the message says that the
            source's files changed while it was written.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> session = gptmap.HostSession("demo_model", tp=4)
    >>> gptmap.load_into(session, start)
    >>> gptmap.diff(start, session).equal
    True
    """
    arguments = dict(locals())
    source, optimizer = at_step(step, source, optimizer)
    variables = SessionVariables.of(session)
    has_cache = variables.found.model_type.application.has_cache
    check_cache(has_cache and has_cache(session), variables.found.dtype)
    length = _session_length(session, sequence_length)
    loader = options_of(
        SessionLoader, arguments, variables=variables, sequence_length=length, adaptation=adaptation_of(session)
    )
    source_options = options_of(SourceOptions, arguments)
    if is_popxl(source):
        source_options.refuse_for_popxl()
        checkpoint = open_popxl(cast(PopxlLike, source), input_options(arguments))
        steps, model, probe = loader.from_popxl(checkpoint, optimizer, requantize)
    else:
        steps, model, probe = loader.from_hugging_face(open_source(cast(TorchLike, source), source_options), optimizer)
    variables.write(session, steps, probe, model.origin, jobs)
    remember(session, model)


def _session_length(session: Session, given: int | None) -> int | None:
    known = known_length(session)
    if given is None:
        return known
    length = limits.check_size(option("sequence_length"), given, limits.DIMENSION)
    if known not in (None, length):
        raise GptmapError(f"The session has {known} positions, which contradicts {option('sequence_length', length)}.")
    return length


class SessionPlan(NamedTuple):
    """The steps that fill a session, and the model that it then holds."""

    steps: list[Step]
    model: Model
    probe: Probe | None = None


@dataclass(frozen=True)
class SessionLoader:
    """Each method gives the steps that fill the session, with every check made that can be made beforehand."""

    variables: SessionForm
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
    def found(self) -> Sharding:
        return settle_graph(self.variables.found, self.graph, "graph", WHERE, recorded=None)

    def from_hugging_face(self, source: HfStateDict, optimizer: TorchLike | None) -> SessionPlan:
        self._check_has_place_for(optimizer)
        check_family(self.found, source.config, WHERE)
        self._check_computes(source.config, source.config.mismatches(self.found.layout))
        return self._steps(*self._fitted(model_for_ipu(source, self.found.layout, optimizer)))

    def from_scratch(self, found: FoundConfig) -> SessionPlan:
        """Plan random weights, as `init` makes them."""
        check_family(self.found, found.config, WHERE)
        self._check_computes(found.config, found.config.mismatches(self.found.layout))
        model = initial_model(found, self.found.layout, self._seed(found.config))
        return self._steps(*self._fitted(model))._replace(probe=None)

    def from_popxl(self, source: PopxlSource, optimizer: TorchLike | None, requantize: bool) -> SessionPlan:
        self._check_has_place_for(optimizer)
        if optimizer is not None and not is_fresh(optimizer):
            raise GptmapError("A torch optimizer's state goes with a Hugging Face source. A checkpoint brings its own.")
        found = self.found
        config = source.known_config()
        check_family(found, config, WHERE)
        source.check_possible()
        # The checkpoint may have been written for an adapted graph, which says nothing about this session's.
        self._check_computes(config, source.mismatches(found.layout))
        stock_mesh = found.mesh if found.graph == STOCK else None
        model, _ = source.read(optimizer is None and bool(found.moments), stock_mesh)
        if source.state.found.moments and not (found.moments or self.infers):
            warn("The session has no optimizer variables, so the checkpoint's optimizer state is not loaded.")
        model = carry_training(replace(model, training_files={}), found.layout, is_quantized=False)
        model, sharding, keeps_own_head = self._fitted(model if optimizer is None else model.with_fresh_adam())
        check_requantize(model, sharding, requantize)
        return self._steps(model, sharding, keeps_own_head)

    def _settings(self, config: ModelConfig) -> AppSettings | None:
        return self.application.settings(config.model_type, self.found.layout) if self.application else None

    def _check_computes(self, config: ModelConfig, mismatches: list[ConfigMismatch]) -> None:
        settings, length = self._settings(config), self.sequence_length
        if settings:
            settings.check_model(config)
            check_cache(settings.get("use_cache"), self.found.dtype)
            length = settings.get("sequence_length", length)
        mismatches = [*mismatches, *config.length_mismatches(length, self.found.dtype)]
        check_arithmetic(
            self.adaptation(config, mismatches) if self.adaptation else mismatches, self.allow_config_mismatch
        )

    def _check_has_place_for(self, optimizer: TorchLike | None) -> None:
        if optimizer is not None and not self.found.moments:
            raise GptmapError(
                "The session's state has no optimizer variables. Build it as NamedTensors(fwd=..., optim=...)."
            )

    def _seed(self, config: ModelConfig) -> int:
        settings = self._settings(config)
        seed = settings.get("seed") if settings and self.seed is None else self.seed
        return DEFAULT_SEED if seed is None else seed

    def _fitted(self, model: Model) -> tuple[Model, Sharding, bool]:
        """Return the model with the session's heads, its sharding, and whether the session keeps its own score head."""
        found = self.found if model.adam else replace(self.found, moments=None)
        keeps_own_head = found.layout.classifies and not model.config.classes
        classes = found.sizes.get("classes") if keeps_own_head else None
        model = retarget(model, found.layout, classes, self._seed(model.config))
        sharding = fit_to_model(found, self.variables.specs, model.config, WHERE)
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
    """Check a sharding against the application's config, and give it that config's exact sizes."""
    settings.refuse(settings.misfits_of_form(sharding), "the session")
    sharding = sharding.resized(**{name: settings.get(name) for name in ROOMY_SIZES if name in settings.values})
    if sharding.sizes["vocab"] < config.vocab_size:
        settings.refuse({"vocab": config.vocab_size}, "the model with PAD, SEP and CLS")
    return sharding
