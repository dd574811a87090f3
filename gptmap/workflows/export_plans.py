"""From a PopXL checkpoint to the plan of a Hugging Face folder."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Sequence, get_args

from gptmap.errors import GptmapError, warn
from gptmap.huggingface.companions import has_vocabulary
from gptmap.huggingface.configs import CONFIG, read_config
from gptmap.huggingface.folder_writer import plan_folder
from gptmap.huggingface.optimizer_files import SavedAdam, open_optimizer
from gptmap.huggingface.optimizer_writer import Hyperparameters, plan_usual_optimizer
from gptmap.huggingface.run_folder import dtype_of_run, plan_like
from gptmap.huggingface.tokenizer import count_tokens
from gptmap.huggingface.tokenizer_edits import with_exported_tokenizer
from gptmap.ipu.feasibility import check_trains
from gptmap.kinds import ExportDtype, FileFormat, PathLike, check_choice
from gptmap.model.logical import Model
from gptmap.model.retargeting import without_score_bias
from gptmap.running.output import Planned
from gptmap.running.steps import FolderPlan
from gptmap.spelling import option
from gptmap.workflows.identifying import Hints
from gptmap.workflows.popxl_sources import PopxlLike, open_popxl


@dataclass(frozen=True)
class Export:
    """What the user asks of a Hugging Face folder."""

    dtype: str | None
    file_format: str
    labels: str | Sequence[str] | None
    optimizer: bool
    like: PathLike | None
    hyperparameters: Hyperparameters

    @property
    def with_optimizer(self) -> bool:
        return self.optimizer or self.like is not None

    def check(self) -> None:
        check_choice("dtype", self.dtype, get_args(ExportDtype))
        check_choice("format", self.file_format, get_args(FileFormat))
        given = ", ".join(map(option, self.hyperparameters.given()))
        if given and not self.with_optimizer:
            raise GptmapError(
                f"{given} can only go into the optimizer's file, and so need {option('optimizer', True)}."
            )


def planned_export(checkpoint: PopxlLike, hints: Hints, export: Export, allow_mismatch: bool) -> Planned:
    export.check()
    like = None if export.like is None else open_optimizer(export.like)
    if like and like.folder and (like.folder / CONFIG).is_file():
        hints = replace(hints, fallback_config=read_config(like.folder))
    source = open_popxl(checkpoint, hints)
    source.check_config(allow_mismatch)
    if export.with_optimizer:
        check_trains(source.state.found.architecture)

    model, sharding = source.read(export.with_optimizer)
    dtype = export.dtype or (dtype_of_run(like) if like else None) or sharding.dtype
    model = without_score_bias(_labelled(model, export.labels), dtype)
    model, companions = with_exported_tokenizer(model, hints.salvage)
    plan = plan_folder(model, dtype, _file_format(export, like), companions)
    model = model.with_check(partial(_warn_of_tokenizer, model, is_named=bool(hints.tokenizer)))
    planned = Planned(model, plan, f"{model.layout.hf_class}, {dtype}")
    return _with_optimizer(planned, like, export.hyperparameters) if export.with_optimizer else planned


def _with_optimizer(planned: Planned, like: SavedAdam | None, chosen: Hyperparameters) -> Planned:
    model, weights = planned.model, planned.plan
    if like:
        model = replace(model, origin=model.origin.including(*like.files))
    run = plan_like(model, like, chosen) if like else plan_usual_optimizer(model, chosen)
    both = FolderPlan(
        steps=[*weights.steps, *run.steps],
        containers=[*weights.containers, *run.containers],
        documents={**weights.documents, **run.documents},
    )
    return Planned(model, both, f"{planned.description}, with {run.containers[0].name}")


def _warn_of_tokenizer(model: Model, is_named: bool) -> None:
    if not has_vocabulary(model.companions):
        warn(
            "The export has no tokenizer, and transformers would make up an empty one. Add the model's own with "
            f"{option('tokenizer')}, or with {option('config')} and the checkpoint that the run began from."
        )
    elif is_named and (count := count_tokens(model.companions)) > model.config.vocab_size:
        warn(f"The tokenizer has {count} tokens and the model only {model.config.vocab_size}, so some texts will fail.")


def _file_format(export: Export, like: SavedAdam | None) -> str:
    """A Trainer that saves torch files may be too old to resume from any other."""
    folder = like.folder if like else None
    if folder and any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("*.safetensors")):
        return "bin"
    return export.file_format


def _labelled(model: Model, labels: str | Sequence[str] | None) -> Model:
    if labels is None:
        return model
    if not model.layout.classifies:
        raise GptmapError(f"{option('labels')} names a classifier's classes, and {model.layout.name} has none.")
    names = [name.strip() for name in labels.split(",")] if isinstance(labels, str) else list(map(str, labels))
    if len(names) != model.config.classes or len(set(names)) != len(names) or not all(names):
        raise GptmapError(
            f"The score head has {model.config.classes} classes, so {option('labels')} needs that many different "
            f"names. It has {names}."
        )
    return replace(model, config=model.config.with_labels(names))
