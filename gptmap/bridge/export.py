"""Working out which files an export to Hugging Face writes, for its weights, its tokenizer and its optimizer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Mapping, Sequence

from gptmap.classifier import with_exported_tokenizer, with_labels, without_score_bias
from gptmap.errors import GptmapError, command, option, warn
from gptmap.execution.steps import FolderPlan
from gptmap.formats.tokenizer_files import has_vocabulary
from gptmap.huggingface.configs import CONFIG, ModelDescription, read_config
from gptmap.huggingface.folder_writer import check_folder_options, plan_folder
from gptmap.huggingface.optimizer_reader import SavedAdam, is_sharded, open_optimizer
from gptmap.huggingface.optimizer_writer import Hyperparameters, plan_usual_optimizer, trained_with
from gptmap.huggingface.run_folder import dtype_of_run, plan_like, with_vocabulary_of
from gptmap.huggingface.tokenizer import warn_of_larger_tokenizer
from gptmap.kinds import PathLike, TokenizerLike
from gptmap.model.unsharded import Model


@dataclass
class Export:
    """The options of an export to Hugging Face. Each field is the option of `to_hf` that has the same name."""

    dtype: str | None = None
    format: str = "safetensors"
    tokenizer: TokenizerLike | None = None
    labels: str | Sequence[str] | None = None
    optimizer: bool = False
    like: PathLike | None = None
    lr: float | None = None
    betas: Sequence[float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    salvage: bool = False

    def __post_init__(self) -> None:
        self.has_optimizer = self.optimizer or self.like is not None
        self._hyperparameters = Hyperparameters(self.lr, self.betas, self.eps, self.weight_decay)
        check_folder_options(self.dtype, self.format)
        _check_hyperparameters(self._hyperparameters, self.has_optimizer)
        if self.like is not None and is_sharded(self.like):
            raise GptmapError(
                f"{self.like} is a sharded checkpoint, and {option('like')} cannot write that form.\n"
                f"Use {command('to_hf')} {option('optimizer', True)}, which writes Adam's state into one optimizer.pt."
            )
        self._run = None if self.like is None else open_optimizer(self.like)

    @property
    def config_of_run(self) -> ModelDescription | None:
        """The config in the `like` folder, which is the earlier GPU run's checkpoint, or None."""
        folder = self._run.folder if self._run else None
        return read_config(folder) if folder and (folder / CONFIG).is_file() else None

    def plan(self, model: Model, own_dtype: str, of_preset: Mapping[str, Any]) -> FolderPlan:
        """List the files of the exported Hugging Face folder, and how each one is to be written.

        `own_dtype` is the checkpoint's dtype. `of_preset` has Adam's settings from the IPU run's preset.
        """
        run = self._run
        dtype = self.dtype or _default_dtype(own_dtype, self.has_optimizer, run)
        model = with_vocabulary_of(model, run) if run else model
        model = without_score_bias(with_labels(model, self.labels), dtype)
        model = model.with_check(partial(_warn_of_tokenizer, model, is_named=self.tokenizer is not None))
        plan = self.plan_weights(model, dtype)
        if self.has_optimizer:
            plan = plan.extended(_plan_optimizer(model, run, self._hyperparameters, of_preset))
        return plan

    def plan_weights(self, model: Model, dtype: str) -> FolderPlan:
        """List the files to write for the weights, the config and the tokenizer."""
        model, tokenizer_files = with_exported_tokenizer(model, self.salvage)
        return plan_folder(model, dtype, "bin" if _saves_torch_files(self._run) else self.format, tokenizer_files)


def _plan_optimizer(
    model: Model, run: SavedAdam | None, chosen: Hyperparameters, of_preset: Mapping[str, Any]
) -> FolderPlan:
    """List the optimizer's files for an export.

    They get the betas of the IPU run, because Adam's moments are valid only with the betas that produced them.
    """
    if run is None:
        return plan_usual_optimizer(trained_with(model, of_preset) if of_preset else model, chosen)
    if chosen.betas is None:
        chosen = replace(chosen, betas=of_preset.get("betas"))
    return plan_like(model, run, chosen)


def _default_dtype(checkpoint_dtype: str, has_optimizer: bool, run: SavedAdam | None) -> str:
    """Choose the export's dtype. With an optimizer it is usually float32, since float16 would zero Adam's moments."""
    if not has_optimizer:
        return checkpoint_dtype
    return (dtype_of_run(run) if run else None) or "float32"


def _check_hyperparameters(hyperparameters: Hyperparameters, has_optimizer: bool) -> None:
    given = ", ".join(map(option, hyperparameters.given()))
    if given and not has_optimizer:
        raise GptmapError(f"{given} can only go into the optimizer's file, and so need {option('optimizer', True)}.")


def _warn_of_tokenizer(model: Model, is_named: bool) -> None:
    if not has_vocabulary(model.tokenizer_files):
        warn(
            "The export has no tokenizer, and transformers would make up an empty one. Add the model's own with "
            f"{option('tokenizer')}, or with {option('config')} and the checkpoint that the run began from."
        )
    elif is_named:
        warn_of_larger_tokenizer(model)


def _saves_torch_files(run: SavedAdam | None) -> bool:
    """Whether an earlier run saved its weights as torch files. If so, its Trainer may be too old for safetensors."""
    folder = run.folder if run else None
    return bool(folder and any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("*.safetensors")))
