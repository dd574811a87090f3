"""Into a live session, whose own variables say what form is wanted."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gptmap.api.resharding import carry_training, check_requantize
from gptmap.api.sources import FRESH, PopxlSource, hf_model, is_popxl, with_fresh_optimizer
from gptmap.engine.classifier import SCORE_BIAS, SCORE_WEIGHT
from gptmap.engine.retarget import retarget
from gptmap.errors import GptmapError, os_errors, warn
from gptmap.huggingface.source import open_source
from gptmap.ipu.application import Application, read_application
from gptmap.ipu.fitting import fit
from gptmap.ipu.reader import State
from gptmap.ipu.session import WHERE, Session, SessionTarget
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.writer import check_qkv_bias, variable_steps
from gptmap.model.config import ModelConfig
from gptmap.model.logical import Model
from gptmap.model.table import Task
from gptmap.running.steps import Step
from gptmap.tensors.matrix import Leaf
from gptmap.tensors.sampling import DEFAULT_SEED


@os_errors()
def load_into(
    session: Session,
    source: Any,
    *,
    config: Any = None,
    revision: str | None = None,
    optimizer: Any = None,
    pad_rows: str | None = None,
    seed: int = DEFAULT_SEED,
    requantize: bool = False,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    allow_config_mismatch: bool = False,
    jobs: int | None = None,
) -> None:
    """Write a model into a session, in the session's layout, degree and dtype.

    `source` is a Hub id, a path, a transformers model, a state dict with `config`, or a PopXL checkpoint of any
    degree. `optimizer` is "fresh", or a torch Adam, its state dict or that dict's file.
    """
    target = SessionTarget(session)
    layout = target.found.layout
    if optimizer is not None and not target.found.moments:
        raise GptmapError(
            "The session's state has no optimizer variables. Build it as NamedTensors(fwd=..., optim=...)."
        )
    if not is_popxl(source):
        opened = open_source(source, config, revision)
        _check_architecture(target, opened.config)
        model, sharding = _fitted(hf_model(opened, layout, optimizer, allow_config_mismatch), target, seed)
        target.write(_checked_steps(model, sharding, pad_rows), jobs)
        return

    if optimizer not in (None, FRESH):
        raise GptmapError("A torch optimizer's state goes with a Hugging Face source. A checkpoint brings its own.")
    popxl = PopxlSource(source, config, from_tp, from_tp2, allow_config_mismatch)
    model, old, state = popxl.read(with_optimizer=optimizer is None and bool(target.found.moments))
    _check_architecture(target, model.config)
    if state.found.moments and not target.found.moments:
        warn("The session has no optimizer variables, so the checkpoint's optimizer state is not loaded.")
    model = carry_training(replace(model, training_files={}), layout, is_quantized=False)
    model, sharding = _fitted(with_fresh_optimizer(model) if optimizer else model, target, seed)
    if old.quantization and old.variables() == sharding.variables():
        target.write(_unchanged_steps(state, old), jobs)
    else:
        check_requantize(old, requantize)
        target.write(_checked_steps(model, sharding, pad_rows), jobs)


@os_errors()
def session_mapping(
    config: Any, session: Session, live_model: Any, pad_rows: str | None, seed: int | None, allow_config_mismatch: bool
) -> dict[Any, np.ndarray]:
    """What the drop-in functions return. `config` is the application's."""
    application, target, source = read_application(config), SessionTarget(session), open_source(live_model)
    _check_architecture(target, source.config)
    application.check_model(source.config)
    model = hf_model(source, target.found.layout, None, allow_config_mismatch)
    seed = application.fields.get("seed", DEFAULT_SEED) if seed is None else seed
    model, sharding = _fitted(model, target, seed)
    return target.mapping(_checked_steps(model, _as_configured(sharding, model.config, application), pad_rows))


def _check_architecture(target: SessionTarget, config: ModelConfig) -> None:
    if target.found.architecture is not config.architecture:
        raise GptmapError(
            f"The session is a {target.found.architecture.title}, the model a {config.architecture.title}."
        )


def _fitted(model: Model, target: SessionTarget, seed: int) -> tuple[Model, Sharding]:
    """The model with the session's heads. The session keeps its own score head unless the model has one."""
    found, had_score = target.found, SCORE_WEIGHT in model.weights
    classes = found.sizes.classes if found.layout.task is Task.CLASSIFICATION and not had_score else 0
    model = retarget(model, found.layout, classes or None, seed)
    sharding = fit(found if model.adam else replace(found, moments=None), target.specs, model.config, WHERE)
    if not had_score:
        kept = {key: matrix for key, matrix in model.weights.items() if key not in (SCORE_WEIGHT, SCORE_BIAS)}
        model = replace(model, weights=kept)
    return model, sharding


def _as_configured(sharding: Sharding, config: ModelConfig, application: Application) -> Sharding:
    """Check the application's config against the session. It knows the exact vocabulary, which shapes do not."""
    get, quantization, layout = application.fields.get, sharding.quantization, sharding.layout
    own: dict[str, Any] = {"dtype": sharding.dtype}
    own.update(
        {"tp1": sharding.mesh.tp, "tp2": sharding.mesh.tp2} if layout.two_dimensional else {"tp": sharding.mesh.tp}
    )
    if layout.task is Task.CLASSIFICATION:
        own["classes"] = sharding.sizes.classes
    if sharding.architecture.quantizable:
        own["quantize_group"] = quantization.group if quantization else 0
    wrong = {name: value for name, value in own.items() if get(name, value) != value}
    if quantization and (get("quantize_dim", quantization.dim) == 0) != (quantization.dim == 0):
        wrong["quantize_dim"] = quantization.dim
    for name in ("vocab", "positions"):
        size = getattr(sharding.sizes, name)
        resized = replace(sharding, sizes=sharding.sizes._replace(**{name: get(name, size)}))
        if resized.variables() != sharding.variables():
            wrong[name] = f"shapes for {size}"
        else:
            sharding = resized
    application.refuse(wrong, "the session")
    if sharding.sizes.vocab < config.sizes.vocab:
        application.refuse({"vocab": config.sizes.vocab}, "the model with PAD, SEP and CLS")
    return sharding


def _checked_steps(model: Model, sharding: Sharding, pad_rows: str | None) -> list[Step]:
    steps = variable_steps(model, sharding, pad_rows)
    model.run_checks()
    check_qkv_bias(model, sharding)
    return steps


def _unchanged_steps(state: State, sharding: Sharding) -> list[Step]:
    """Quantised codes that already have the session's form go in as they are, at no further loss."""
    return [Step.plain(name, Leaf(state.variables[name]), spec) for name, spec in sharding.variables().items()]
