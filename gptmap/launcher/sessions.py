"""Intercepting a launched script's sessions, to load the model into them and to save the trained weights."""

from __future__ import annotations

import os
import signal
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Iterator

from gptmap.bridge.popxl_source import PopxlSource
from gptmap.bridge.session_loader import SessionPlan, checked_against
from gptmap.errors import GptmapError, command, option, without_warnings
from gptmap.huggingface.configs import ModelDescription
from gptmap.ipu.checkpoint import DATALOADER
from gptmap.ipu.manifest import MANIFEST, manifest_bytes
from gptmap.ipu.recognition import fit_to_model
from gptmap.ipu.session import WHERE, SessionVariables, is_left_unfetched
from gptmap.ipu.sharding import MOMENTS, OPTIM, STEP, Sharding
from gptmap.launcher.application import UnknownCodeError, Wrapper
from gptmap.launcher.instances import has_several_instances, is_first_instance, say
from gptmap.launcher.mends import NOTHING_TO_LOAD, ir_of
from gptmap.launcher.outputs import Documents, describe, variable_files, write_rescue
from gptmap.launcher.preflight import Preflight
from gptmap.launcher.start import Start
from gptmap.model.unsharded import AdamState, Model

RECORD = "_gptmap_record"


@dataclass
class SessionRecord:
    """What the launcher knows about one session."""

    variables: SessionVariables
    sharding: Sharding
    trains: bool
    sequence_length: int
    holds: Start | None = None  # the model in it, until the script trains it or writes to it
    step_counts: int = 1  # how many different ones its optimizer began with
    has_unsaved_steps: bool = False


def record_of(session: Any) -> SessionRecord:
    record: SessionRecord = getattr(session, RECORD)
    return record


class Sessions:
    """Patches Graphcore's session class, so that gptmap can fill each session and save those that have trained.

    Attributes:
        trained: The training sessions that have run. The last one is exported.
        checkpoints: The folders that have been saved, some of which the script may have deleted again.
    """

    def __init__(self, preflight: Preflight) -> None:
        self._preflight = preflight
        self.trained: list[Any] = []
        self.checkpoints: list[Path] = []
        self.has_any = False

    def wrappers(self) -> dict[str, Wrapper]:
        return {
            "__init__": self._make,
            "run": self._run,
            "__exit__": self._detach,
            "write_variables_data": self._write,
            "load_checkpoint": self._load_checkpoint,
            "load_from_session": self._load_from_session,
            "save_checkpoint": self._save_checkpoint,
        }

    def _make(
        self,
        make: Callable[..., None],
        session: Any,
        inputs: Any,
        outputs: Any,
        state: Any,
        *others: Any,
        **options: Any,
    ) -> None:
        """Wrap `TaskSession.__init__`, to check the model before compiling and to fill the session afterwards."""
        preflight = self._preflight
        if preflight.app_config is None:
            raise GptmapError(
                f"The script has not shown its config, so {command('launch')} cannot check the model against it.\n"
                f"Get the config from {preflight.script.application.setup}, or build the session with "
                f"{preflight.script.job.builder}()."
            )
        preflight.check(preflight.app_config)
        variables = SessionVariables(state)
        trains = any(variable.name.endswith(MOMENTS) for variable in ir_of(others, options).main_graph.variables)
        if trains:
            self._check_keeps_training(variables, fetches=options.get("weights_to_host_on_exit", True))
        with without_warnings():
            plan = preflight.plan(preflight.start, variables, trains)
        settings = preflight.settings
        sharding = checked_against(
            settings, fit_to_model(variables.form, variables.specs, plan.model.config, WHERE), plan.model.config
        )
        if preflight.mapped:
            preflight.mapped.check_is_mapped_by(sharding)

        make(session, inputs, outputs, state, *others, **options)

        self.has_any = True
        sharding = replace(sharding, dp=settings.get("dp", 1))
        setattr(session, RECORD, SessionRecord(variables, sharding, trains, settings.get("sequence_length")))
        self._fill(session, preflight.start, plan, is_mapped=bool(preflight.mapped and preflight.mapped.holds_model))
        if trains:
            session.session_state["steps"] = preflight.first_step

    def _check_keeps_training(self, variables: SessionVariables, fetches: bool) -> None:
        preflight = self._preflight
        if not preflight.script.job.trains:
            raise GptmapError(
                f"{preflight.script.path.name} trains, but it does not import the module that builds its graph."
            )
        if preflight.changes.lists_optimizer and not variables.form.moments:
            raise UnknownCodeError("The naming of Adam's variables")
        if preflight.outputs.export is not None and not fetches:
            raise GptmapError(
                f"The session does not fetch its weights when it detaches, so {option('export')} would lose them."
            )

    def _fill(self, session: Any, start: Start, plan: SessionPlan, is_mapped: bool = False) -> None:
        preflight = self._preflight
        record = record_of(session)
        is_checked = start is preflight.start
        if not is_mapped:
            probe = None if is_checked else plan.probe
            record.variables.write(session, plan.steps, probe, plan.model.origin, preflight.jobs)
        record.holds = start
        record.step_counts = len(set(plan.model.adam.steps.values())) if plan.model.adam else 1
        # With this, gptmap's own functions need no config for the session.
        session._model_description = (
            preflight.description
            if is_checked
            else ModelDescription(plan.model.config, preflight.description.tokenizer_files)
        )

    def fill(self, session: Any, start: Start | None = None) -> None:
        """Write a model's weights into a session, unless they are already there.

        By default, the model is the one that the user passed to `launch`.
        """
        start = start or self._preflight.start
        record = record_of(session)
        if record.holds is not start:
            self._fill(session, start, self._preflight.plan(start, record.variables, record.trains))

    def fill_for_script(self, session: Any) -> None:
        """Load the model into a session in place of the script's own conversion, and restore any earlier progress."""
        self.fill(session)
        if self._preflight.first_step:
            self._resume(session, self._preflight.start)

    def _write(self, write: Callable[..., None], session: Any, tensors: Any) -> None:
        if tensors:
            record_of(session).holds = None
        write(session, tensors)

    def _load_checkpoint(self, _: object, session: Any, checkpoint_dir: str, *others: Any, **options: Any) -> None:
        """Replace the session's `load_checkpoint` with gptmap's loader, which can reshard and never skips a weight."""
        if checkpoint_dir == NOTHING_TO_LOAD:
            self.fill(session)
            return
        start = self._preflight.start
        if not _is_in_folder(start, checkpoint_dir):
            start = start.from_checkpoint(checkpoint_dir)
        self.fill(session, start)
        self._resume(session, start)

    def _resume(self, session: Any, start: Start) -> None:
        """Give a training session the step and the data loader's position that a checkpoint records."""
        record = record_of(session)
        if not record.trains:
            return
        progress = start.session_info(record.sharding.layout)
        progress.pop("lr_schedule", None)  # the script's present settings win
        session.session_state.update(progress)
        position = start.run_file(DATALOADER, record.sharding.layout)
        if position and session.dataloader:
            session.dataloader.resume(filename=str(position))

    def _load_from_session(self, _: object, session: Any, src: Any, *others: Any, **options: Any) -> None:
        self.fill(session, self._preflight.start.from_checkpoint(src))

    def _run(self, run: Callable[..., Any], session: Any, *arguments: Any, **options: Any) -> Any:
        record = record_of(session)
        if not record.trains:
            return run(session, *arguments, **options)
        step = session.session_state["steps"]
        with ctrl_c_deferred():  # an interrupted step would leave some weights updated, and others not
            record.holds = None
            try:
                outputs = run(session, *arguments, **options)
            except Exception:
                session.session_state["steps"] = step
                raise
            self.trained = [*(other for other in self.trained if other is not session), session]
            record.has_unsaved_steps = True
        return outputs

    def _detach(self, detach: Callable[..., Any], session: Any, error_type: type | None, *details: Any) -> Any:
        if error_type:
            _fetch_after_failure(session)
        return detach(session, error_type, *details)

    def _save_checkpoint(self, save: Callable[..., None], session: Any, checkpoint_dir: str) -> None:
        folder = Path(os.path.expanduser(checkpoint_dir))
        # The session deletes its oldest save before it writes the new one, so it must not be stopped in between.
        with ctrl_c_deferred():
            earlier_files = variable_files(folder) if is_first_instance() else set()
            save(session, checkpoint_dir)
            record_of(session).has_unsaved_steps = False
            if is_first_instance() and folder.is_dir():
                for file, _ in earlier_files & variable_files(folder):  # of another save, under other names
                    file.unlink()
                describe(folder, self._documents(session))
                self.checkpoints.append(folder.resolve())

    def _documents(self, session: Any) -> Documents:
        """Return gptmap.json and the tokenizer files for a session's checkpoint.

        The caller must have fetched the session's weights.
        """
        record = record_of(session)
        description: ModelDescription = session._model_description
        model = Model(description.config, record.sharding.layout, {}, adam=self._adam_record(session))
        options = {
            "pad_rows": None,
            "seed": self._preflight.settings.get("seed"),
            "memmap": False,
            "sequence_length": record.sequence_length,
        }
        documents = {name: file.read_bytes() for name, file in description.tokenizer_files.items()}
        return {**documents, MANIFEST: manifest_bytes(model, record.sharding, options)}

    def _adam_record(self, session: Any) -> AdamState | None:
        """Return the step counts and the settings of the session's optimizer, without its moments."""
        record = record_of(session)
        if not record.sharding.moments:
            return None
        counters = {
            name: variable
            for name, variable in session.state.to_dict().items()
            if name.startswith(OPTIM) and name.endswith(STEP)
        }
        steps = {name: float(session.get_tensor_data(variable)) for name, variable in counters.items()}
        matrices = self._preflight.adam_settings()
        groups = [matrices, {**matrices, "weight_decay": 0.0}]
        return AdamState({}, {}, steps, groups=groups, is_mixed=len(set(steps.values())) != record.step_counts)

    def finish(self) -> Path | None:
        """Export the trained model after the script has finished, and return the result of that export.

        If the script trained several sessions, the earlier ones are saved as checkpoints.
        """
        outputs = self._preflight.outputs
        if outputs.export is not None and not self.trained:
            raise GptmapError("The script has made no training step, so there is nothing to export.")
        for session in self.trained:
            if session.is_attached:
                session.__exit__(None, None, None)
        path = None
        if outputs.export is not None and is_first_instance():
            path = outputs.write_export(self.trained[-1], self._preflight.adam_settings())
            self.trained.pop()
            say(f"Exported the model to {path}")
        self.save_unsaved()
        return path

    def save_unsaved(self, error: BaseException | None = None) -> None:
        """Save the weights that the script has trained since its last save, unless the user passed `--trial`."""
        with ctrl_c_deferred():
            for session in self.trained:
                if session.is_attached:
                    _fetch_after_failure(session)
                    session.__exit__(type(error), error, None)
                if is_first_instance() and record_of(session).has_unsaved_steps:
                    self._write_rescue(session)
                elif error and self.checkpoints:
                    say(f"The trained weights are in {self.checkpoints[-1]}")

    def _write_rescue(self, session: Any) -> None:
        if is_left_unfetched(session):
            say("The steps since the last save are lost, since their weights were not fetched.")
            return
        for folder in self._preflight.outputs.rescue_places(self._preflight.app_config, session.session_state["steps"]):
            try:
                write_rescue(session, folder, self._documents(session))
            except OSError as error:
                say(f"The trained weights could not be saved in {folder}: {error}")
            else:
                record_of(session).has_unsaved_steps = False
                self.checkpoints.append(folder)
                say(f"Saved the trained weights in {folder}")
                return


def _fetch_after_failure(session: Any) -> None:
    """Fetch the trained weights, which a session does not do by itself after an exception."""
    # All instances must take part in a fetch, and the others may not have failed.
    if has_several_instances() or not record_of(session).has_unsaved_steps:
        return
    try:
        with suppress(KeyboardInterrupt), ctrl_c_deferred():  # the script is ending already
            session.weights_to_host()
    except Exception as error:
        say(f"The trained weights could not be fetched: {error}")


def _is_in_folder(start: Start, path: str) -> bool:
    """Whether `path` is the folder that the launched model is read from."""
    folder = start.source.origin.folder if isinstance(start.source, PopxlSource) else None
    return folder is not None and folder.resolve() == Path(os.path.expanduser(path)).resolve()


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Let a Ctrl-C that comes during the block take effect only after it."""
    if threading.current_thread() is not threading.main_thread():  # only that thread gets signals
        yield
        return
    received = []
    usual_handler = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual_handler)
    if received:
        signal.raise_signal(signal.SIGINT)
