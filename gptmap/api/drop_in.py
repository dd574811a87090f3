"""Replacements for the `hf_mapping` functions of Graphcore's applications, with the same arguments as the originals."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, NoReturn, TypeVar, Union, cast

import numpy as np

from gptmap.api.host_session import HostSession
from gptmap.bridge.popxl_source import (
    CheckpointOptions,
    PopxlLike,
    PopxlSource,
    open_popxl,
    remember_model,
    remembered_model,
)
from gptmap.bridge.session_loader import SessionLoader
from gptmap.errors import GptmapError, command, os_errors
from gptmap.huggingface import live
from gptmap.huggingface.configs import ModelDescription
from gptmap.huggingface.key_check import check_keys
from gptmap.huggingface.source import open_source
from gptmap.huggingface.state_dict import HfStateDict, own_layout
from gptmap.ipu.app_config import AppConfig
from gptmap.ipu.checkpoint import has_manifest, is_popxl
from gptmap.ipu.session import (
    ADAPTATION,
    Adaptation,
    NamedTree,
    PopxlVariable,
    Session,
    SessionVariables,
    adaptation_of,
    beyond_adaptation,
    fetch,
)
from gptmap.ipu.target import retarget
from gptmap.kinds import Arguments, GraphName, HasStateDict, PadRows, TorchLike, checked_arguments, options_of
from gptmap.model.config import ModelType
from gptmap.model.mismatches import check_arithmetic
from gptmap.model.table import Role
from gptmap.report import Report

if TYPE_CHECKING:
    import torch


ModelLike = Union[TorchLike, Session]
LiveModel = TypeVar("LiveModel", bound=HasStateDict)


class ModelStandIn:
    """An empty object that a launched script gets in place of a transformers model.

    When the script passes it to `hf_mapping`, gptmap fills the session with the real weights.
    """

    def __init__(self, fill: Callable[[Session], None]) -> None:
        self.fill = fill

    def _unchanged(self, *arguments: object, **options: object) -> ModelStandIn:
        return self

    eval = half = float = to = _unchanged

    def __call__(self, *arguments: object, **options: object) -> NoReturn:
        raise GptmapError(f"The script runs a transformers model, but {command('launch')} loads none.")


def map_hf_model(
    config: object,
    session: Session,
    hf_model: ModelLike,
    *,
    graph: GraphName | None = None,
    pad_rows: PadRows | None = None,
    seed: int | None = None,
    allow_config_mismatch: bool = False,
    allow_overflow: bool = False,
) -> dict[PopxlVariable, np.ndarray]:
    """Convert a model into an array for each of a session's variables, in the session's own layout.

    Args:
        config: The application's own config.
        session: Its session. Its weights are fetched, so that a later write does not upload stale ones.
        hf_model: A transformers model, a path, a Hub id, or a PopXL checkpoint or session of any degree.
        graph: Whether a two-dimensional session runs the "stock" or the "corrected" graph, if gptmap cannot tell.
        pad_rows: Fill all padding with the "mean" row or with "zero". Default: the mean row in the head or a tied
            embedding, and zero elsewhere.
        seed: The seed for a classifier's new tokens. Default: `config.model.seed`, or 42.
        allow_config_mismatch: Accept a config that the stock graph does not support, because you have changed the graph
            to match it.
        allow_overflow: Do not check that the activations fit float16.

    Returns:
        `{variable: array}`, for `session.write_variables_data`. The arrays are copies, and the model is not changed.

    Raises:
        MismatchError: The model's tensors or the session's variables are not those that the config describes.
        GptmapError: The application's config, the session and the model do not fit each other.
    """
    mapping = _map(locals(), SessionVariables.of(session), hf_model)
    fetch(session)
    return mapping


def map_pretrained(
    config: object,
    session: Session,
    pretrained: ModelLike,
    *,
    graph: GraphName | None = None,
    pad_rows: PadRows | None = None,
    seed: int | None = None,
    allow_config_mismatch: bool = False,
    allow_overflow: bool = False,
) -> dict[PopxlVariable, np.ndarray]:
    """Convert a model into an array for each of a session's variables, in the session's own layout.

    Args:
        config: The application's own config.
        session: Its session. Its weights are fetched, so that a later write does not upload stale ones.
        pretrained: A transformers model, a path, a Hub id, or a PopXL checkpoint or session of any degree.
        graph: Whether a two-dimensional session runs the "stock" or the "corrected" graph, if gptmap cannot tell.
        pad_rows: Fill all padding with the "mean" row or with "zero". Default: the mean row in the head or a tied
            embedding, and zero elsewhere.
        seed: The seed for a classifier's new tokens. Default: `config.model.seed`, or 42.
        allow_config_mismatch: Accept a config that the stock graph does not support, because you have changed the graph
            to match it.
        allow_overflow: Do not check that the activations fit float16.

    Returns:
        `{variable: array}`, for `session.write_variables_data`. The arrays are copies, and the model is not changed.

    Raises:
        MismatchError: The model's tensors or the session's variables are not those that the config describes.
        GptmapError: The application's config, the session and the model do not fit each other.
    """
    mapping = _map(locals(), SessionVariables.of(session), pretrained)
    fetch(session)
    return mapping


def map_variables(
    config: object,
    variables: NamedTree,
    hf_model: ModelLike,
    *,
    graph: GraphName | None = None,
    pad_rows: PadRows | None = None,
    seed: int | None = None,
    allow_config_mismatch: bool = False,
    allow_overflow: bool = False,
) -> dict[PopxlVariable, np.ndarray]:
    """Convert a model into an array for each of a session's variables, in the session's own layout.

    Args:
        config: The application's own config.
        variables: `session.state`.
        hf_model: A transformers model, a path, a Hub id, or a PopXL checkpoint or session of any degree.
        graph: Whether a two-dimensional session runs the "stock" or the "corrected" graph, if gptmap cannot tell.
        pad_rows: Fill all padding with the "mean" row or with "zero". Default: the mean row in the head or a tied
            embedding, and zero elsewhere.
        seed: The seed for a classifier's new tokens. Default: `config.model.seed`, or 42.
        allow_config_mismatch: Accept a config that the stock graph does not support, because you have changed the graph
            to match it.
        allow_overflow: Do not check that the activations fit float16.

    Returns:
        `{variable: array}`, for `session.write_variables_data`. The arrays are copies, and the model is not changed.

    Raises:
        MismatchError: The model's tensors or the session's variables are not those that the config describes.
        GptmapError: The application's config, the session and the model do not fit each other.
    """
    return _map(locals(), SessionVariables(variables), hf_model)


@os_errors()
def _map(arguments: Arguments, variables: SessionVariables, source: ModelLike) -> dict[PopxlVariable, np.ndarray]:
    arguments = checked_arguments(arguments, SessionLoader, own="config session hf_model pretrained")
    config = arguments["config"]
    session = arguments.get("session")
    form = variables.form
    if isinstance(source, ModelStandIn):
        if session:
            source.fill(session)
        return {}
    application = AppConfig(config)
    adaptation = _adaptation(config, session)
    loader = options_of(SessionLoader, arguments, variables=variables, application=application, adaptation=adaptation)
    opened = open_for_application(source, application, form.model_type)
    if isinstance(opened, PopxlSource):
        steps, model, probe = loader.from_popxl(opened, optimizer=None, requantize=False)
    else:
        steps, model, probe = loader.from_hugging_face(opened, optimizer=None)
    mapping = variables.mapping(steps, probe)
    model.origin.check_unchanged()
    remember_model(session, model)
    return mapping


def _adaptation(config: object, session: object) -> Adaptation | None:
    """Return the changes that `gptmap.llama.adapt` made to the session's graph, or None if it made none."""
    asked = getattr(config, ADAPTATION, None)
    if hasattr(session, "ir"):
        built = adaptation_of(session)
    else:
        built = asked if asked and (asked.was_built or isinstance(session, HostSession)) else None
    if asked and not built:
        raise GptmapError("This session was built before its config was adapted. Call adapt first.")
    return built


def open_for_application(source: ModelLike, application: AppConfig, model_type: ModelType) -> HfStateDict | PopxlSource:
    """Open a model in any form. If a checkpoint has no config, its sizes are taken from the application's config."""
    if not is_popxl(source):
        return open_source(cast(TorchLike, source))
    has_own_config = has_manifest(source) or remembered_model(source)
    described = None if has_own_config else ModelDescription(application.settings(model_type).model_config(model_type))
    return open_popxl(cast(PopxlLike, source), CheckpointOptions(config=described))


def load_to_hf(
    session: Session,
    hf_model: LiveModel,
    *,
    graph: GraphName | None = None,
    salvage: bool = False,
    allow_config_mismatch: bool = False,
) -> LiveModel:
    """Fill a transformers model from a session, in the model's own dtype.

    If the session's head differs from its embedding, a tied model is untied, provided that its family allows that.

    Args:
        session: The session. Optimizer variables in its state are ignored.
        hf_model: The model to fill.
        graph: Whether a two-dimensional session runs the "stock" or the "corrected" graph, if gptmap cannot tell.
        salvage: Accept a session whose weights come from two saves, or that is larger than the model.
        allow_config_mismatch: Accept a config that the stock graph does not support, because you have changed the graph
            to match it.

    Returns:
        `hf_model`.

    Raises:
        MismatchError: The session's variables are not those of this model.
        GptmapError: A value is not finite in the model's dtype, or the model cannot hold the session's weights. The
            model is then as it was.
    """
    if not isinstance(hf_model, HasStateDict):
        raise GptmapError(f"Expected a transformers model to fill, not {type(hf_model).__name__}.")
    target = open_source(hf_model)
    layout = own_layout(target)
    config = target.config
    check_keys(target, layout)
    source = open_popxl(session, CheckpointOptions(config=ModelDescription(config), graph=graph, salvage=salvage))
    session_layout = source.layout
    if layout.classifies and not session_layout.classifies:
        score = [str(config.model_type.table.hf_name(Role.SCORE))]
        Report(missing=score).raise_any(f"The session is {session_layout.name}, and the model is a classifier.")
    if session_layout.classifies and source.config_as_stored(source.known_config()).vocab_size != config.vocab_size:
        raise GptmapError(
            "The session is a classifier, and the model has no rows for its PAD, SEP and CLS.\n"
            "Build the model with 3 more tokens than the base model, and with pad_token_id = vocab_size - 3."
        )
    check_arithmetic(beyond_adaptation(session, config, config.mismatches(layout)), allow_config_mismatch)
    model = retarget(source.read()[0], layout)
    model.run_checks()
    live.fill(cast("torch.nn.Module", hf_model), target, model)
    return hf_model
