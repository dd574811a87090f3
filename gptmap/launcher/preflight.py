"""The checks that come before a launched script compiles its graph, which takes many minutes on an IPU."""

from __future__ import annotations

import copy
import glob
import math
import os
import shutil
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from gptmap.bridge.session_loader import SessionLoader, SessionPlan
from gptmap.classifier import config_on_the_ipu
from gptmap.errors import GptmapError, command, listed, option, warn
from gptmap.execution.destination import private_mode
from gptmap.execution.executor import Executor
from gptmap.formats.tokenizer_json import count_tokens
from gptmap.huggingface.configs import ModelDescription
from gptmap.huggingface.encoding import load_codec
from gptmap.ipu.app_config import AppConfig, AppSettings
from gptmap.ipu.session import ADAPTATION, SessionSpecs
from gptmap.ipu.sharding import Sharding, unbuildable_vocab
from gptmap.ipu.target import Target
from gptmap.launcher.application import Changes
from gptmap.launcher.instances import say
from gptmap.launcher.mapped_folder import MappedFolder
from gptmap.launcher.mends import NOTHING_TO_LOAD
from gptmap.launcher.outputs import REMOTE, Outputs
from gptmap.launcher.script import Script
from gptmap.launcher.start import Start
from gptmap.model.unsharded import Model


@dataclass
class Preflight:
    """Checks the script's config against the model, before the slow compilation for IPUs begins.

    Attributes:
        app_config: The application's config as it was last seen, or None before the script has one.
        start: What fills the sessions: the checkpoint that the script loads, or else the launched model.
        description: That model's config on the IPU, and copies of its tokenizer files that last for the whole run.
        first_step: The step at which training starts or resumes.
        mapped: The script's memory-mapped folder, if it has one.
    """

    script: Script
    launched: Start
    changes: Changes
    outputs: Outputs
    scratch: Path
    allow_config_mismatch: bool = False
    allow_overflow: bool = False
    jobs: int | None = None

    app_config: Any = field(default=None, init=False)
    start: Start = field(init=False)
    description: ModelDescription = field(init=False)
    first_step: int = field(default=0, init=False)
    mapped: MappedFolder | None = field(default=None, init=False)
    _tokenizer: Any = field(default=None, init=False)
    _checked: object = field(default=None, init=False)

    def check(self, config: Any) -> None:
        """Make every check for this config. A script may change its config later, so this may run several times."""
        self.app_config = config
        for change in self.changes.on_config:
            change(config)
        self._check_application()
        inputs = self._paths_to_load(), self._mapped_path(), self.settings.get("dtype")
        if inputs != self._checked:
            self._check_inputs()
            self._checked = inputs

    @property
    def settings(self) -> AppSettings:
        return AppConfig(self.app_config).settings(self.script.application.model_type, self.script.layout)

    def plan(self, start: Start, form: SessionSpecs, trains: bool) -> SessionPlan:
        """Work out how to convert the model for a session, and make every check that needs no weights."""
        loader = SessionLoader(
            form,
            allow_config_mismatch=self.allow_config_mismatch,
            allow_overflow=self.allow_overflow,
            application=AppConfig(self.app_config),
            adaptation=getattr(self.app_config, ADAPTATION, None),
            infers=not trains,
        )
        return start.plan(loader)

    def tokenizer(self) -> Any:
        """Return a new copy of the model's tokenizer, since scripts add tokens to theirs."""
        if self.app_config is None:
            raise GptmapError("The script asks for a tokenizer before it has parsed its config. Parse that first.")
        if self._tokenizer is None:
            raise GptmapError(
                f"The script needs a tokenizer, and the model has none. Name one with {option('tokenizer')}."
            )
        tokenizer = copy.deepcopy(self._tokenizer)
        if "pad_token" not in tokenizer.special_tokens_map:
            tokenizer.pad_token = tokenizer.eos_token
        for change in self.changes.on_tokenizer:
            change(tokenizer, self.app_config)
        return tokenizer

    def _check_application(self) -> None:
        """Refuse the settings with which the application would fail, or would silently give wrong results."""
        config = self.app_config
        if self.script.job.generates and self.script.is_published:
            self._check_generation()
        try:
            config.validate()
            if self.script.job.trains and not config.model.eval:
                config.gradient_accumulation  # noqa: B018 (it raises unless the batch sizes fit)
        except (AssertionError, RuntimeError) as error:
            raise GptmapError(f"The application refuses its settings: {error}") from error
        self.script.application.check(config, self.changes.model)
        length = self.settings.get("sequence_length")
        parts = getattr(config.execution, "attention_serialisation", 1)
        if length % parts:
            raise GptmapError(
                f"execution.attention_serialisation is {parts}, which does not divide the sequence length, {length}."
            )
        positions = self.changes.model.sizes.get("positions")
        if self.script.job.trains:  # training can give values to positions that the model lacks
            positions = self.settings.get("positions")
        if positions and length > positions:
            raise GptmapError(f"model.sequence_length is {length}, which is beyond the model's {positions} positions.")

    def _check_generation(self) -> None:
        mesh = self.settings.mesh
        if mesh.tp * mesh.tp2 == 1:
            raise GptmapError(f"Graphcore's {self.script.path.name} fails at degree 1. Use a degree of 2 or more.")
        for setting in ("data_parallel", "device_iterations"):
            if getattr(self.app_config.execution, setting, 1) != 1:
                raise GptmapError(f"Graphcore's {self.script.path.name} fails unless execution.{setting} is 1.")

    def _paths_to_load(self) -> list[str]:
        load = getattr(getattr(self.app_config, "checkpoint", None), "load", None)
        if load in (None, NOTHING_TO_LOAD):
            return []
        if load.startswith(REMOTE):
            raise GptmapError(f"{command('launch')} loads only local checkpoints. Download {load} first.")
        matches = sorted(glob.glob(os.path.expanduser(load))) if self.script.job.globs_load else []
        return matches or [load]

    def _mapped_path(self) -> str | None:
        setting = self.script.application.memmap_setting
        return attrgetter(setting)(self.app_config) if setting else None

    def _check_inputs(self) -> None:
        job = self.script.job
        starts = [self.launched.from_checkpoint(path) for path in self._paths_to_load()] or [self.launched]
        self.start = starts[0]
        sharding = self._foreseen_sharding()
        plans = [self.plan(start, SessionSpecs(sharding, sharding.variables()), job.trains) for start in starts]
        model = plans[0].model
        if sharding.layout.classifies and not (job.trains or self.start.description.config.classes):
            raise GptmapError(
                "The model has no score head, so the script would validate a random one. Fine-tune it first."
            )
        if self.script.is_published and model.config.classes < len(job.labels):
            raise GptmapError(
                f"The script trains for {len(job.labels)} classes, and the model has {model.config.classes}."
            )
        self.description = self._lasting_description(model)
        self._load_tokenizer()
        if job.trains:
            self._check_training(model, sharding)
        if path := self._mapped_path():
            self.mapped = MappedFolder(Path(path), model, sharding, self._target(), self.jobs)
            self.mapped.check(self.start)
        # Reading the weights takes longest, so it comes last.
        for plan in plans:
            Executor(self.jobs).check(plan.steps, plan.probe)
        self._announce()

    def _announce(self) -> None:
        """Print which checkpoint the script loads and which steps it trains, since its arguments may not show that."""
        job = self.script.job
        if loaded := self._paths_to_load():
            what = "The weights and the optimizer come" if job.trains else "The weights come"
            say(f"{what} from {listed(loaded)}, which the script loads, and not from the launched model.")
        if job.trains and self.mapped:
            say(f"The script trains the files in {self.mapped.path} in place.")
        if job.trains and job.counts_steps:
            first, last = (
                run * self.app_config.execution.device_iterations for run in (self.first_step, self._last_step)
            )
            say(f"The script trains from step {first} to step {last}, both included.")

    @property
    def _last_step(self) -> int:
        """The index of the script's last call to `session.run`. One call can make several training steps."""
        runs: float = self.app_config.training.steps / self.app_config.execution.device_iterations
        return math.ceil(runs)

    def _target(self) -> Target:
        layout = self.script.layout
        target = Target(graph=self.changes.graph, app_preset=AppConfig(self.app_config))
        return target.with_preset(self.start.config_for(layout), layout)

    def _foreseen_sharding(self) -> Sharding:
        """Predict the layout, degrees and dtype of the session that the script will build."""
        layout = self.script.layout
        training = self.script.application.model_type.application.training
        has_moments = (
            self.script.job.trains
            and training is not None
            and (training.optimizer_in_state or self.changes.lists_optimizer)
            and getattr(self.app_config.checkpoint, "optim_state", True)
        )
        config = config_on_the_ipu(self.start.config_for(layout), layout)
        if layout.classifies:
            config = replace(config, classes=self.settings.get("classes"))
        sharding = self._target().sharding(config, layout, ("float32", "float32") if has_moments else None)
        if obstacle := unbuildable_vocab(sharding):
            raise GptmapError(obstacle)
        return sharding

    def _lasting_description(self, model: Model) -> ModelDescription:
        """Return the model's config, with copies of its tokenizer files in case the script overwrites them."""
        folder = self.scratch / "tokenizer"
        folder.mkdir(exist_ok=True)
        folder.chmod(private_mode(self.scratch / "new", model.origin))  # an export is as private as its inputs
        copies = {name: folder / name for name in model.tokenizer_files}
        for name, file in copies.items():
            file.parent.mkdir(exist_ok=True)
            shutil.copyfile(model.tokenizer_files[name], file)
        config = model.config
        labels = self.script.job.labels
        has_new_head = (
            not self.start.description.config.classes and self.start.description.config.labelled_classes is None
        )
        if self.script.is_published and has_new_head and config.classes == len(labels) > 0:
            config = config.with_labels(list(labels))
        return ModelDescription(config, copies)

    def _load_tokenizer(self) -> None:
        self._tokenizer = None
        if self.script.is_published and not self.script.job.needs_tokenizer:
            return
        codec = load_codec(self.start.description.tokenizer_files, self.description.config)
        self._tokenizer = codec.tokenizer if codec else None
        if self.script.is_published:
            self.tokenizer()
        tokens = count_tokens(self.description.tokenizer_files)
        if tokens > self.settings.get("vocab"):
            raise GptmapError(
                f"The tokenizer has {tokens} tokens, and the model has only {self.description.config.vocab_size}. "
                f"Name the model's own with {option('tokenizer')}."
            )

    def _check_training(self, model: Model, sharding: Sharding) -> None:
        if model.adam:
            self.settings.check_continues(model.adam)
            run_epsilon = model.adam.groups[0].get("eps") if model.adam.groups else None
            if run_epsilon not in (None, self.changes.epsilon):
                warn(f"The run had an Adam epsilon of {run_epsilon}, and goes on with {self.changes.epsilon}.")
        self.first_step = self._first_step(model) if self.script.job.counts_steps else 0
        if self._last_step < self.first_step:
            step = self.first_step * self.app_config.execution.device_iterations
            raise GptmapError(
                f"The run goes on at step {step}, but training.steps is {self.app_config.training.steps}.\n"
                f"That is the number of the last step, so give one of at least {step}."
            )
        if self.first_step and sharding.moments and not model.adam:
            warn("The checkpoint has no optimizer state, so Adam starts afresh in the middle of the run.")
        described = replace(model, config=self.description.config, tokenizer_files=self.description.tokenizer_files)
        self.outputs.check(self.app_config, described, sharding, self.adam_settings(), self._mapped_path())
        self.outputs.check_no_save_is_overwritten(self.app_config, model, self.first_step)

    def _first_step(self, model: Model) -> int:
        info = self.start.session_info(self.script.layout) if self._paths_to_load() else {}
        if "steps" in info:
            return int(info["steps"])
        updates = (model.adam.run_steps or model.adam.step) if model.adam else 0
        return int(updates // self.app_config.execution.device_iterations)

    def adam_settings(self) -> dict[str, Any]:
        """Return the settings of the script's optimizer, under torch's keys."""
        rate = self.app_config.training.optimizer.learning_rate.maximum
        return {**self.settings.adam, "lr": rate, "eps": self.changes.epsilon}
