"""Running a script of one of Graphcore's applications with any model."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Sequence

from gptmap.bridge.popxl_source import CheckpointOptions, input_options
from gptmap.bridge.preparation import is_fresh
from gptmap.bridge.runs import at_step
from gptmap.errors import GptmapError, option, os_errors
from gptmap.huggingface.configs import ModelDescription
from gptmap.huggingface.source import SourceOptions
from gptmap.ipu.preset_entry import as_yaml
from gptmap.ipu.session import Session
from gptmap.ipu.target import Target
from gptmap.kinds import (
    Arguments,
    ConfigLike,
    Dtype,
    Globs,
    GraphName,
    PathLike,
    StepChoice,
    TokenizerLike,
    TorchLike,
    checked_arguments,
    options_of,
)
from gptmap.launcher.application import APPLICATION_EPSILON, Changes, UnknownCodeError, name_of, summary_of
from gptmap.launcher.hooks import Hooks, require_sdk
from gptmap.launcher.instances import say
from gptmap.launcher.outputs import Outputs, absolute
from gptmap.launcher.preflight import Preflight
from gptmap.launcher.preset import build_preset
from gptmap.launcher.script import Script, recognise_script
from gptmap.launcher.sessions import Sessions
from gptmap.launcher.start import Start, open_start
from gptmap.results.launch import Launch

PRESET_NAME = "gptmap"


def launch(
    script: PathLike,
    script_arguments: Sequence[object] = (),
    *,
    model: TorchLike | ConfigLike | Session,
    tp: int | None = None,
    tp2: int | None = None,
    attention_tp: int | None = None,
    dtype: Dtype | None = None,
    sequence_length: int | None = None,
    preset: str | None = None,
    optimizer: TorchLike | None = None,
    step: StepChoice | None = None,
    tokenizer: TokenizerLike | None = None,
    prompt_format: str | None = None,
    export: PathLike | None = None,
    trial: bool = False,
    skip_mend: str | Sequence[str] = (),
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    requantize: bool = False,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    from_graph: GraphName | None = None,
    salvage: bool = False,
    allow_config_mismatch: bool = False,
    allow_overflow: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    jobs: int | None = None,
) -> Launch:
    """Run a script of one of Graphcore's applications with this model, in this process and with no file edited.

    The script gets a preset for the model, the model's tokenizer, and sessions that hold the model's weights. Its known
    faults are mended, and each checkpoint that it saves gets gptmap.json and the tokenizer. If training ends with an
    exception or Ctrl-C, or the export fails, the weights are first saved as a checkpoint.

    Args:
        script: A published script, or your own, in the application's folder.
        script_arguments: The script's own command line, as a list of words. It wins over the preset.
        model: Whatever `load_into` takes. A named model, a config.json or a config as a dict gives random weights.
        tp: The tensor-parallel degree. Default: that of `preset`, or else that of a checkpoint.
        tp2: The second degree, for a two-dimensional application.
        attention_tp: A smaller degree for attention alone, for Llama and GPT-NeoX. Default: the largest possible.
        dtype: The weights' dtype. Default: a checkpoint's own, or "float16".
        sequence_length: The session's sequence length. Default: that of a checkpoint, or else the default of `plan`,
            limited to the model's sliding window.
        preset: Take the training and execution settings from the application's own preset of this name.
        optimizer: Continue a run: a Trainer's checkpoint folder, or a torch optimizer, its state dict or its file. The
            export then has the optimizer too. "fresh" drops a checkpoint's optimizer state, and starts at step 0.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        tokenizer: The tokenizer to use in place of the model's own: a live one, a path or a Hub id.
        prompt_format: A text in which {prompt} stands for each prompt. Default: prompts are passed as they are.
        export: The folder to which the trained model is written for Hugging Face.
        trial: Allow a training run that neither saves nor exports.
        skip_mend: The names of mends that are not to be applied.
        config: The model's config, where it has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: If the source holds several models, take the one whose names start with this.
        ignore: Glob patterns for the names of tensors to drop, such as "v_head.*".
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        requantize: Decode 4-bit weights that the session stores differently, although that loses precision.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.
        from_graph: Whether a two-dimensional input is for the "stock" or the "corrected" graph, if gptmap cannot tell.
        salvage: Accept a checkpoint that is out of date, mixes two saves, or is larger than its config says.
        allow_config_mismatch: Accept a config that the stock graph does not support, because you have changed the graph
            to match it.
        allow_overflow: Do not check that the activations fit float16.
        overwrite: Replace `export` if it is one checkpoint or empty, and let the script save over earlier checkpoints.
        dry_run: Make every check that needs no Poplar SDK, and do not run the script.
        jobs: How many threads convert the weights. Default: one for each core, up to 16.

    Returns:
        The preset, the mends, and the folders that were written.

    Raises:
        GptmapError: The model or an option is wrong, the application's code is not recognised, or the export failed.
            The script's own exceptions pass through unchanged.
    """
    arguments = checked_arguments(
        locals(),
        Target,
        SourceOptions,
        CheckpointOptions,
        Outputs,
        Preflight,
        own="script_arguments model optimizer step prompt_format skip_mend requantize from_graph dry_run",
    )
    with tempfile.TemporaryDirectory(prefix="gptmap-launch-") as scratch_name:
        scratch = Path(scratch_name)
        with os_errors():
            recognised = recognise_script(script, script_arguments)
            _check_options(recognised, arguments)
            start = _checked_start(recognised, arguments)
            preset_name = preset or PRESET_NAME
            yaml = as_yaml(preset_name, build_preset(recognised, start, options_of(Target, arguments), preset))
            preset_file = scratch / "preset.yml"
            preset_file.write_text(yaml, "utf-8")
            changes = _facts_for_mends(recognised, start, prompt_format)
            mends = _choose_mends(changes, [skip_mend] if isinstance(skip_mend, str) else skip_mend)

        # The script may change the working directory.
        outputs = options_of(Outputs, arguments, launched=start, export=export and absolute(export))
        preflight = options_of(
            Preflight, arguments, script=recognised, launched=start, changes=changes, outputs=outputs, scratch=scratch
        )
        sessions = Sessions(preflight)
        hooks = Hooks(preflight, sessions, preset_file, preset_name)
        exported = None
        with recognised.environment():
            if dry_run:
                hooks.parse_without_sdk()
            else:
                exported = _run(hooks, sessions, mends, isinstance(start.source, ModelDescription))
    checkpoints = tuple(folder for folder in dict.fromkeys(sessions.checkpoints) if folder.exists())
    return Launch(recognised.application.title, recognised.path, yaml, mends, dry_run, checkpoints, exported)


def _check_options(script: Script, arguments: Arguments) -> None:
    name = script.path.name
    for for_training in ("export", "optimizer"):
        if arguments[for_training] is not None and not script.job.trains:
            raise GptmapError(f"{name} does not train, so leave out {option(for_training)}.")
    if arguments["export"] == "":
        raise GptmapError("The export's path is empty.")
    prompt_format = arguments["prompt_format"]
    if prompt_format is not None and not script.job.reads_prompts:
        raise GptmapError(f"{name} reads no prompts, so leave out {option('prompt_format')}.")
    if prompt_format is not None and "{prompt}" not in prompt_format:
        raise GptmapError(f"{option('prompt_format')} must have {{prompt}} in it, where each prompt is to stand.")


def _checked_start(script: Script, arguments: Arguments) -> Start:
    checkpoint_options = input_options(arguments)
    model, optimizer = at_step(arguments["step"], arguments["model"], arguments["optimizer"])
    source = open_start(model, options_of(SourceOptions, arguments), checkpoint_options)
    start = Start(source, checkpoint_options, optimizer, arguments["requantize"])
    model_type = start.description.config.model_type
    if model_type.application is not script.application.model_type.application:
        raise GptmapError(
            f"The model is a {model_type.title}, which runs in Graphcore's {model_type.application.title} application. "
            f"{script.path.name} belongs to the {script.application.title} application."
        )
    if isinstance(source, ModelDescription) and optimizer is not None and not is_fresh(optimizer):
        raise GptmapError(f"A model with random weights continues no run, so leave out {option('optimizer')}.")
    return start


def _facts_for_mends(script: Script, start: Start, prompt_format: str | None) -> Changes:
    """Create the `Changes` object for this launch, which gives the mends their inputs and collects their patches."""
    adam = start.adam_settings(script.layout) if script.job.trains else {}
    epsilon = adam.get("eps", APPLICATION_EPSILON)
    return Changes(script.path, script.job, start.config_for(script.layout), prompt_format or "{prompt}", epsilon)


def _choose_mends(changes: Changes, skipped: Sequence[str]) -> dict[str, str]:
    """Let each mend that is not skipped register its changes, and return the summaries of those that are needed."""
    mends = {name_of(mend): mend for mend in changes.job.mends}
    for name in skipped:
        if name not in mends:
            raise GptmapError(f"{changes.script.name} has no mend {name!r}.\nIts mends: {', '.join(mends)}.")
    needed = {}
    for name, mend in mends.items():
        try:
            if name not in skipped and mend(changes):
                needed[name] = summary_of(mend)
        except UnknownCodeError as error:
            raise GptmapError(
                f"{error}\nSo the mend {name} cannot be applied: {summary_of(mend)}\n"
                f"If your code does not need it, pass {option('skip_mend', name)}."
            ) from error
    return needed


def _run(hooks: Hooks, sessions: Sessions, mends: dict[str, str], is_random: bool) -> Path | None:
    """Run the script, and then export the trained model. After an error, the weights are saved as a checkpoint."""
    require_sdk()
    for name, summary in mends.items():
        say(f"mend {name}: {summary}")
    if is_random:
        say("The model starts from random weights.")
    try:
        hooks.run_script()
        return sessions.finish()
    except BaseException as error:
        sessions.save_unsaved(error)
        raise
