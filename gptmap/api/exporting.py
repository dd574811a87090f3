"""From PopXL to Hugging Face: a folder, a state dict or a live model."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Sequence, TypeVar

from gptmap.api.replaceable import why_no_checkpoint
from gptmap.api.sources import PopxlSource
from gptmap.engine.retarget import retarget
from gptmap.errors import GptmapError, os_errors
from gptmap.extras import require
from gptmap.huggingface import live
from gptmap.huggingface.names import SCORE
from gptmap.huggingface.optimizer_writer import plan_optimizer
from gptmap.huggingface.reader import check_keys
from gptmap.huggingface.source import open_source
from gptmap.huggingface.writer import FORMATS, plan_folder, without_score_bias
from gptmap.ipu.reader import read_model
from gptmap.ipu.session import Session, read_session
from gptmap.ipu.sharding import DTYPES
from gptmap.model.arithmetic import check_arithmetic
from gptmap.model.table import Task
from gptmap.report import Report
from gptmap.running.job import Progress
from gptmap.running.output import Output, Planned
from gptmap.running.results import Conversion
from gptmap.running.steps import FolderPlan

if TYPE_CHECKING:
    import torch

LiveModel = TypeVar("LiveModel")


def to_hf(
    checkpoint: Any,
    out: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    format: str = "safetensors",
    optimizer: bool = False,
    lr: float | None = None,
    betas: Sequence[float] | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
    config: Any = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    allow_config_mismatch: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    jobs: int | None = None,
    mpi: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
) -> Conversion:
    """Write a folder for `from_pretrained` from a checkpoint or a live session.

    The options are those of `gptmap to-hf`.
    """

    def plan() -> Planned:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        given = {name: value for name, value in settings.items() if value is not None}
        if given and not optimizer:
            raise GptmapError("--lr, --betas, --eps and --weight-decay go into optimizer.pt, and need --optimizer.")
        if format not in FORMATS:
            raise GptmapError(f"The format is {format!r}; it must be {' or '.join(FORMATS)}.")
        source = PopxlSource(checkpoint, config, from_tp, from_tp2, allow_config_mismatch)
        model, sharding, _ = source.read(with_optimizer=optimizer)
        chosen = _dtype(dtype or sharding.dtype)
        model = without_score_bias(model, chosen)
        folder = plan_folder(model, chosen, format)
        if optimizer:
            extra = plan_optimizer(model, given)
            folder = FolderPlan(
                [*folder.steps, *extra.steps], [*folder.containers, *extra.containers], folder.documents
            )
        return Planned(model, folder, f"{model.layout.hf_class}, {chosen}" + ", with optimizer.pt" * optimizer)

    return Output(out, why_no_checkpoint, overwrite, dry_run, resume, sync, jobs, mpi, progress).write(plan)


@os_errors()
def to_state_dict(
    session_or_checkpoint: Any,
    config: Any = None,
    *,
    dtype: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    allow_config_mismatch: bool = False,
) -> dict[str, torch.Tensor]:
    """The state dict of the matching transformers class, as copies. A session needs `config`."""
    require("to_state_dict", "torch")
    model, sharding, _ = PopxlSource(session_or_checkpoint, config, from_tp, from_tp2, allow_config_mismatch).read()
    return live.state_dict(model, _dtype(dtype or sharding.dtype))


def load_to_hf(session: Session, hf_model: LiveModel, *, allow_config_mismatch: bool = False) -> LiveModel:
    """Fill the model from the session, in the model's own dtype, and return it."""
    if not hasattr(hf_model, "state_dict"):
        raise GptmapError(f"Expected a transformers model to fill, not {type(hf_model).__name__}.")
    target = open_source(hf_model)
    layout, config = live.layout_of(target), target.config
    check_keys(target, layout)
    state = read_session(session)
    is_classifier = state.found.layout.task is Task.CLASSIFICATION
    if layout.task is Task.CLASSIFICATION and not is_classifier:
        Report(missing=[SCORE]).raise_any(f"The session is {state.found.layout.name}, and the model is a classifier.")
    if is_classifier and not config.has_new_tokens:
        raise GptmapError(
            "The session is a classifier, and the model has no rows for its PAD, SEP and CLS.\n"
            "Build the model with 3 more tokens than the base model, and with pad_token_id = vocab_size - 3."
        )
    check_arithmetic(config, allow_config_mismatch)
    live.fill(hf_model, retarget(read_model(state, *state.fit(config, with_optimizer=False)), layout))
    return hf_model


def _dtype(dtype: str) -> str:
    if dtype not in DTYPES:
        raise GptmapError(f"The dtype is {dtype}; it must be {' or '.join(DTYPES)}.")
    return dtype
