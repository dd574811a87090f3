"""From any form of a model to a Hugging Face folder."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Mapping, Sequence, cast

from gptmap.api.inputs import as_hugging_face_model, at_step, open_with
from gptmap.api.overwrite import output_of
from gptmap.api.popxl_source import PopxlLike, PopxlSource
from gptmap.api.to_ipu import check_not_adapted
from gptmap.errors import GptmapError, command, option, warn
from gptmap.execution.steps import FolderPlan
from gptmap.huggingface.configs import CONFIG, FoundConfig, read_config
from gptmap.huggingface.folder_writer import check_folder_options, plan_folder
from gptmap.huggingface.optimizer_reader import SavedAdam, is_sharded, open_optimizer, with_optimizer
from gptmap.huggingface.optimizer_writer import Hyperparameters, plan_usual_optimizer, trained_with
from gptmap.huggingface.run_folder import dtype_of_run, plan_like, with_vocabulary_of
from gptmap.huggingface.state_dict import HfStateDict, without_score_bias
from gptmap.huggingface.tokenizer import warn_of_larger_tokenizer, with_exported_tokenizer
from gptmap.huggingface.tokenizer_files import has_vocabulary
from gptmap.ipu.probe import with_epsilon_check
from gptmap.ipu.sharding import check_trains
from gptmap.kinds import (
    ConfigLike,
    ExportDtype,
    FileFormat,
    Globs,
    GraphName,
    PathLike,
    StepChoice,
    TokenizerLike,
    TorchLike,
    dtype_name,
    options_of,
)
from gptmap.model.logical import Model
from gptmap.progress import Progress
from gptmap.results.conversion import Conversion


def to_hf(
    checkpoint: PopxlLike | TorchLike,
    out: PathLike,
    *,
    dtype: ExportDtype | None = None,
    format: FileFormat = "safetensors",
    tokenizer: TokenizerLike | None = None,
    labels: str | Sequence[str] | None = None,
    step: StepChoice | None = None,
    optimizer: bool = False,
    like: PathLike | None = None,
    lr: float | None = None,
    betas: Sequence[float] | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    app_config: PathLike | None = None,
    preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    graph: GraphName | None = None,
    salvage: bool = False,
    allow_config_mismatch: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    sync: bool = True,
    jobs: int | None = None,
    mpi: bool = False,
    progress: Progress | bool | None = None,
) -> Conversion:
    """Convert a PopXL checkpoint, or any other form of a model, to a folder that `from_pretrained` loads.

    Args:
        checkpoint: A PopXL checkpoint's folder, a live session, or anything that `to_ipu` takes.
        out: The folder to create.
        dtype: Of the weights. Default: the input's, or float32 with an optimizer. With `like`, it is the run's
            own dtype if the run's optimizer had that too.
        format: "bin" writes torch files, which transformers 4.18 needs.
        tokenizer: A tokenizer to put into the folder: a live one, a path or a Hub id.
        labels: The names of a classifier's classes, in order: a list, or one text with commas.
        step: Of a folder that holds several checkpoints, take the one of this step, or the "latest".
        optimizer: Also write optimizer.pt, for torch's AdamW over two groups: the matrices, and the rest.
        like: Write the optimizer as this earlier run has it: a Trainer's checkpoint folder, or an optimizer's file.
            From a folder, the scheduler and the Trainer's state come too, moved on by the steps made since, and the
            weights are torch files if its own are.
        lr: The optimizer's learning rate. Default: as recorded. Without any, the export is refused.
        betas: Its two betas. Default: the preset's, or as recorded, or 0.9 and 0.999.
        eps: Its epsilon. Default: as recorded, or 1e-6.
        weight_decay: Its decay of the matrices. Default: the preset's, or as recorded, or 0.01.
        config: The model's config, where the checkpoint has no gptmap.json: a path, a Hub id, a dict or a transformers
            config.
        revision: A branch, tag or commit on the Hub.
        prefix: Take the model whose tensors lie under this name, out of several.
        ignore: Globs of tensors to drop, such as a value head's.
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of its preset. It may be left out if only one fits the shapes.
        from_tp: The degree of headerless files that come without gptmap.json.
        from_tp2: Their second degree.
        graph: Which two-dimensional graph the checkpoint is for, where neither its shapes nor gptmap.json show that.
        salvage: Take a checkpoint that is stale, mixed or larger than its config, which is otherwise refused.
        allow_config_mismatch: Accept a config that only an adapted graph computes.
        overwrite: Replace `out` if it is one checkpoint, or empty.
        dry_run: Make every check that needs no weights, and write nothing.
        resume: Continue an interrupted run with the same source and options.
        sync: Flush the output to the disk, so that it survives a power cut.
        jobs: How many threads to use. Default: one for each core, up to 16.
        mpi: Share the work among the processes that mpiexec started.
        progress: True shows a bar. A function is called with the bytes that are done, and the total.

    Returns:
        What was written, and where.

    Raises:
        MismatchError: The variables are not those that the config describes.
        GptmapError: The input or an option is wrong, or the output could not be written. Any earlier output is then as
            it was.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> sorted(file.name for file in gptmap.to_hf(start, "model").path.iterdir())
    ['config.json', 'model.safetensors']
    """
    dtype = dtype_name(dtype)
    arguments = dict(locals())
    output = output_of(arguments)
    with output.planning():
        export = options_of(Export, arguments)
        (checkpoint,) = at_step(step, checkpoint)
        described = {**arguments, "fallback_config": export.config_of_run}
        source = open_with(checkpoint, described, headers_only=dry_run)
        if isinstance(source, PopxlSource):
            plan = _plan_from_checkpoint(source, export, allow_config_mismatch)
        else:
            plan = _plan_from_source(source, export, checkpoint)
    return output.write(plan)


def _plan_from_checkpoint(source: PopxlSource, export: Export, allow_config_mismatch: bool) -> FolderPlan:
    source.check_config(allow_config_mismatch)
    if export.has_optimizer:
        check_trains(source.state.found.model_type)
    model, sharding = source.read(export.has_optimizer)
    model = with_epsilon_check(model, source.settings)
    return export.plan(model, sharding.dtype, source.settings.adam if source.settings else {})


def _plan_from_source(source: HfStateDict, export: Export, place: object) -> FolderPlan:
    """Plan a clean folder for a Hugging Face model. Its optimizer, if that is wanted, is in the same file or folder."""
    model = as_hugging_face_model(source)
    if export.has_optimizer:
        check_not_adapted(source)
        if not source.has_optimizer:
            raise GptmapError(
                "The model has no optimizer state beside it. "
                f"Leave out {option('optimizer', True)} and {option('like')}."
            )
        model = with_optimizer(model, source, cast(TorchLike, place))
    return export.plan(model, _stored_dtype(source), {})


def _stored_dtype(source: HfStateDict) -> str:
    """Return the dtype of the stored weights. If they have several, only float32 holds them all."""
    computed = source.implied | source.adapted
    dtypes = {tensor.dtype for name, tensor in source.tensors.items() if name not in computed}
    return dtypes.pop() if dtypes in ({"float16"}, {"bfloat16"}) else "float32"


@dataclass
class Export:
    """What a Hugging Face folder is to hold. The fields are the options of `to_hf` that have the same names."""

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
    def config_of_run(self) -> FoundConfig | None:
        """The config in the folder that `like` names, if it has one."""
        folder = self._run.folder if self._run else None
        return read_config(folder) if folder and (folder / CONFIG).is_file() else None

    def plan(self, model: Model, own_dtype: str, of_preset: Mapping[str, Any]) -> FolderPlan:
        """Plan the folder. `own_dtype` is the input's, and `of_preset` has the Adam settings that trained it."""
        run = self._run
        dtype = self.dtype or _default_dtype(own_dtype, self.has_optimizer, run)
        model = with_vocabulary_of(model, run) if run else model
        model = without_score_bias(_with_labels(model, self.labels), dtype)
        model = model.with_check(partial(_warn_of_tokenizer, model, is_named=self.tokenizer is not None))
        plan = self.plan_weights(model, dtype)
        if self.has_optimizer:
            plan = plan.extended(_plan_optimizer(model, run, self._hyperparameters, of_preset))
        return plan

    def plan_weights(self, model: Model, dtype: str) -> FolderPlan:
        """Plan the weights, the config and the tokenizer."""
        model, companions = with_exported_tokenizer(model, self.salvage)
        return plan_folder(model, dtype, "bin" if _saves_torch_files(self._run) else self.format, companions)


def _plan_optimizer(
    model: Model, run: SavedAdam | None, chosen: Hyperparameters, of_preset: Mapping[str, Any]
) -> FolderPlan:
    """Plan the optimizer's files. The moments mean something only with the betas of the preset that made them."""
    if run is None:
        return plan_usual_optimizer(trained_with(model, of_preset) if of_preset else model, chosen)
    if chosen.betas is None:
        chosen = replace(chosen, betas=of_preset.get("betas"))
    return plan_like(model, run, chosen)


def _default_dtype(checkpoint_dtype: str, has_optimizer: bool, run: SavedAdam | None) -> str:
    """Choose the export's dtype. torch casts Adam's moments to it, and in float16 the second moments become zero."""
    if not has_optimizer:
        return checkpoint_dtype
    return (dtype_of_run(run) if run else None) or "float32"


def _check_hyperparameters(hyperparameters: Hyperparameters, has_optimizer: bool) -> None:
    given = ", ".join(map(option, hyperparameters.given()))
    if given and not has_optimizer:
        raise GptmapError(f"{given} can only go into the optimizer's file, and so need {option('optimizer', True)}.")


def _warn_of_tokenizer(model: Model, is_named: bool) -> None:
    if not has_vocabulary(model.companions):
        warn(
            "The export has no tokenizer, and transformers would make up an empty one. Add the model's own with "
            f"{option('tokenizer')}, or with {option('config')} and the checkpoint that the run began from."
        )
    elif is_named:
        warn_of_larger_tokenizer(model)


def _saves_torch_files(run: SavedAdam | None) -> bool:
    """A Trainer that saves torch files may be too old to resume from any other."""
    folder = run.folder if run else None
    return bool(folder and any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("*.safetensors")))


def _with_labels(model: Model, labels: str | Sequence[str] | None) -> Model:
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
