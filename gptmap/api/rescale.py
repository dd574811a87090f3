"""The `rescale` function, which makes a model's activations fit float16."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, Sequence

from gptmap.bridge.export import Export
from gptmap.bridge.inputs import as_hugging_face_model, open_with
from gptmap.bridge.overwrite import output_of
from gptmap.bridge.popxl_source import CheckpointOptions
from gptmap.bridge.runs import at_step
from gptmap.errors import GptmapError, option
from gptmap.execution.executor import Executor
from gptmap.execution.output import Output
from gptmap.graphs.operations import COARSE_LOGIT, LARGEST_FLOAT16, WINNING_LOGIT
from gptmap.huggingface.source import SourceOptions
from gptmap.ipu.probe import Probe
from gptmap.ipu.session import Session
from gptmap.kinds import (
    ConfigLike,
    ExportDtype,
    FileFormat,
    Globs,
    GraphName,
    PathLike,
    StepChoice,
    TorchLike,
    checked_arguments,
    dtype_name,
)
from gptmap.model.table import Role
from gptmap.model.unsharded import Model
from gptmap.progress import Progress
from gptmap.results.conversion import Conversion
from gptmap.results.peaks import Float16Peak
from gptmap.tensors.computed import centred

HEADROOM = 4  # a real text gives larger values than the probe's few tokens


def rescale(
    source: TorchLike | Session,
    out: PathLike,
    *,
    dtype: ExportDtype = "float32",
    format: FileFormat = "safetensors",
    step: StepChoice | None = None,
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
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    sync: bool = True,
    jobs: int | None = None,
    mpi: bool = False,
    progress: Progress | bool | None = None,
) -> Conversion:
    """Rescale a model's weights so that its activations fit float16, and write it as a Hugging Face model.

    The result gives the same probabilities as the original. On a few random tokens, its activations stay below a
    quarter of float16's limit. Large logits are all shifted by the same amount at each position.

    Args:
        source: A Hugging Face model in any form, a PopXL checkpoint, or a live session.
        out: The folder to create.
        dtype: The weights' dtype. A narrower one than float32 rounds the changed values.
        format: "bin" writes torch files, which transformers 4.18 needs.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        config: The model's config, where the source has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: If the source holds several models, take the one whose names start with this.
        ignore: Glob patterns for the names of tensors to drop, such as "v_head.*".
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        app_config: In place of `config`, the YAML file of the application that saved a checkpoint.
        preset: The name of the preset in `app_config`. You can leave it out if only one matches the checkpoint.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.
        graph: Whether a two-dimensional checkpoint is for the "stock" or the "corrected" graph, if its files do not
            say.
        salvage: Accept a checkpoint that is out of date, mixes two saves, or is larger than its config says.
        overwrite: Replace `out` if it holds only one checkpoint or model, or is empty.
        dry_run: Measure the largest activation before and after rescaling, but write nothing.
        resume: Continue an interrupted run with the same source and options.
        sync: Flush the output to the disk, so that it survives a power cut.
        jobs: How many threads to use. Default: one for each core, up to 16.
        mpi: Share the work among the processes that mpiexec started.
        progress: True shows a progress bar. A function is called with the bytes written and the total.

    Returns:
        What was written, and where. Its description gives the largest value before and after.

    Raises:
        MismatchError: The tensors are not those that the config describes.
        GptmapError: The model already fits float16, rescaling cannot make it fit, the input or an option is wrong, or
            the output could not be written.
    """
    dtype = dtype_name(dtype)
    arguments = checked_arguments(locals(), Output, SourceOptions, CheckpointOptions, own="source dtype format step")
    output = output_of(arguments)
    with output.planning():
        export = Export(dtype, format, salvage=salvage)
        (source,) = at_step(step, source)
        rescaled, changes = _rescaled(as_hugging_face_model(open_with(source, arguments)), jobs)
        plan = export.plan_weights(rescaled, dtype)
    return output.write(replace(plan, description=", ".join([plan.description, *changes])))


def _rescaled(model: Model, jobs: int | None) -> tuple[Model, list[str]]:
    """Return a model that fits float16, and a short description of each change."""
    before = _Extremes.of(model, jobs)
    if not math.isfinite(before.peak.value):
        raise GptmapError(
            f"The model overflows even float32, in the {before.peak.place}. "
            "The training run may have diverged: use an earlier checkpoint."
        )
    rewrite = model.edits.rescale
    centres_head = model.matrix_of(Role.HEAD) is not None and before.winning_logit * HEADROOM >= COARSE_LOGIT
    if before.fits and not centres_head:
        raise GptmapError(f"The model needs no rescaling: its largest value is {before}. Convert it as it is.")
    if rewrite and not before.leaves_headroom:
        model = rewrite(model, before.excess())
    if centres_head:
        model = _with_centred_head(model)
    after = _Extremes.of(model, jobs)
    if not after.fits:
        raise GptmapError(
            f"Rescaling cannot help this model: its largest value would still be {after}, and its winning logit "
            f"{after.winning_logit:,.0f}. In float16 they must stay well below {LARGEST_FLOAT16:,} and {COARSE_LOGIT}."
            f"\nIf it is refused in float16, convert it with {option('dtype', 'float32')}."
        )
    changes = [] if before.leaves_headroom else [f"a peak of {after} in place of {before}"]
    if centres_head:
        changes.append(f"a winning logit of {after.winning_logit:,.0f} in place of {before.winning_logit:,.0f}")
    return model, changes


def _with_centred_head(model: Model) -> Model:
    """Subtract the head's mean row from each of its rows. That shifts all logits alike, which the softmax ignores."""
    heads = [weight.key for weight in model.table if weight.role in (Role.HEAD, Role.HEAD_BIAS)]
    return model.with_weights({key: centred(key, model.weights[key].T).T for key in heads})


class _Extremes(NamedTuple):
    """The largest activations and logits that the probe finds in a model."""

    peaks: Sequence[Float16Peak]

    @classmethod
    def of(cls, model: Model, jobs: int | None) -> _Extremes:
        probe = Probe(model)
        Executor(jobs).check_values(model, probe)
        return cls(probe.peaks)

    @property
    def peak(self) -> Float16Peak:
        return max(self.peaks, key=lambda peak: peak.value)

    @property
    def winning_logit(self) -> float:
        return max((peak.value for peak in self.peaks if peak.place == WINNING_LOGIT), default=0)

    @property
    def leaves_headroom(self) -> bool:
        return self.peak.value * HEADROOM <= LARGEST_FLOAT16

    @property
    def fits(self) -> bool:
        return self.leaves_headroom and self.winning_logit < COARSE_LOGIT

    def excess(self) -> dict[str, float]:
        """Return, for each kind of activation, the factor by which it must shrink to fit float16 with a margin."""
        ascending = sorted(self.peaks, key=lambda peak: peak.value)
        return {peak.place: peak.value * HEADROOM / LARGEST_FLOAT16 for peak in ascending}

    def __str__(self) -> str:
        return f"{self.peak.value:,.0f} ({self.peak.place})"
