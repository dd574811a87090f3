"""The definitions of the commands. Each passes its options to the public function of the same name."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import click

from gptmap.cli import options as shared
from gptmap.cli.help_pages import CommandWithExamples, DescribedArgument, GroupedCommands, Section
from gptmap.cli.options import choice, switch, value
from gptmap.cli.process import announce, convert, examine, messages, run_script, show
from gptmap.version import __version__

CONVERTING = "Converting"
RUNNING = "Running on IPUs"
CHECKING = "Checking"
MAKING = "Making and changing models"


def _show_version(context: click.Context, option: click.Parameter, is_wanted: bool) -> None:
    if is_wanted and not context.resilient_parsing:
        show(f"gptmap {__version__}")
        context.exit()


@click.group(cls=GroupedCommands, context_settings={"help_option_names": ["--help", "-h"]})
@click.option("--version", is_flag=True, expose_value=False, callback=_show_version, help="Show the version.")
def app() -> None:
    """Move language-model weights between Hugging Face and tensor-parallel PopXL sessions.

    Exit status: 0 if done, 1 if the model failed a check, 2 if the input or an option is wrong.

    For completion in bash, run `eval "$(_GPTMAP_COMPLETE=bash_source gptmap)"`.
    """


def command(
    heading: str, examples: Sequence[str], parameters: Sequence[click.Parameter]
) -> Callable[[Callable[..., None]], None]:
    def register(function: Callable[..., None]) -> None:
        name = function.__name__.replace("_", "-")
        help = function.__doc__
        app.add_command(CommandWithExamples(name, heading, examples, callback=function, params=parameters, help=help))

    return register


@command(
    CONVERTING,
    examples=["MODEL", "MODEL --tp 4 --yaml"],
    parameters=[
        DescribedArgument("source", shared.ANY_MODEL),
        *shared.DEGREES,
        shared.LAYOUT,
        shared.NEW_DTYPE,
        *shared.PRESET,
        shared.SEQUENCE_LENGTH,
        switch(Section.APPLICATION, "--training", "Plan for the training script, and not for inference."),
        shared.STEP,
        shared.CONFIG,
        *shared.READING_A_SOURCE,
        *shared.INPUT_DEGREES,
        switch(Section.OUTPUT, "--yaml", "Print an entry for the application's YAML file. It needs --tp."),
        value(Section.OUTPUT, "--name NAME", "What to call that entry."),
        shared.JSON,
    ],
)
def plan(**options: Any) -> None:
    """List the degrees that fit a model, with its sizes at each."""
    examine("plan", options)


@command(
    CONVERTING,
    examples=["MODEL checkpoint --tp 4", "MODEL checkpoint --app-config config/inference.yml --preset NAME"],
    parameters=[
        shared.SOURCE,
        shared.OUT,
        *shared.NEW_CHECKPOINT,
        shared.NEW_DTYPE,
        *shared.QUANTIZATION,
        shared.TOKENIZER,
        shared.STEP,
        shared.CONFIG,
        *shared.READING_A_SOURCE,
        value(
            Section.MODEL, "--optimizer PATH|fresh", "Add Adam's state: a torch file's, a Trainer folder's, or zeros."
        ),
        shared.SEED,
        shared.CLASSES,
        shared.PATCHED_SCRIPT,
        shared.ALLOW_MISMATCH,
        shared.ALLOW_OVERFLOW,
        *shared.WRITING,
    ],
)
def to_ipu(**options: Any) -> None:
    """Convert a Hugging Face model to a PopXL checkpoint."""
    convert("to_ipu", options)


@command(
    CONVERTING,
    examples=["checkpoint model", "RUN_FOLDER model --step latest", "saved-by-a-session model --config checkpoint"],
    parameters=[
        DescribedArgument("checkpoint", shared.ANY_MODEL),
        shared.OUT,
        shared.STEP,
        shared.CONFIG,
        *shared.READING_A_SOURCE,
        shared.TOKENIZER,
        value(Section.MODEL, "--labels A,B,C", "The names of a classifier's classes."),
        switch(Section.MODEL, "--optimizer", "Also write optimizer.pt, for torch's AdamW."),
        shared.SALVAGE,
        shared.ALLOW_MISMATCH,
        *shared.READING_A_CHECKPOINT,
        value(Section.OPTIMIZER, "--like PATH", "Continue this Trainer folder, or write an optimizer like this file."),
        value(Section.OPTIMIZER, "--lr X", "The optimizer's learning rate. Default: as recorded.", float),
        value(
            Section.OPTIMIZER,
            "--betas X Y",
            "Its betas. Default: the preset's, or as recorded, or 0.9 0.999.",
            float,
            nargs=2,
        ),
        value(Section.OPTIMIZER, "--eps X", "Its epsilon. Default: as recorded, or 1e-6.", float),
        value(
            Section.OPTIMIZER,
            "--weight-decay X",
            "Its decay of the matrices. Default: as for the betas, or 0.01.",
            float,
        ),
        choice(
            Section.OUTPUT,
            "--dtype",
            shared.EXPORT_DTYPES,
            "The weights' dtype. Default: the input's, or float32 with an optimizer.",
        ),
        shared.FORMAT,
        *shared.WRITING,
    ],
)
def to_hf(**options: Any) -> None:
    """Convert a PopXL checkpoint, or any model, to a Hugging Face folder."""
    convert("to_hf", options)


@command(
    CONVERTING,
    examples=["checkpoint for-eight-ipus --tp 8"],
    parameters=[
        shared.CHECKPOINT,
        shared.OUT,
        *shared.NEW_CHECKPOINT,
        choice(Section.SHARDING, "--dtype", shared.DTYPES, "The weights' dtype. Default: the checkpoint's."),
        *shared.QUANTIZATION,
        switch(Section.RARE, "--requantize", "Accept the loss of quantising again, where groups do not stay whole."),
        shared.STEP,
        shared.CONFIG,
        switch(Section.MODEL, "--drop-optimizer", "Leave the optimizer state behind."),
        shared.SEED,
        shared.CLASSES,
        shared.SALVAGE,
        value(Section.UNRECORDED, "--from-preset NAME", shared.INPUT_PRESET_HELP),
        *shared.INPUT_DEGREES,
        choice(Section.RARE, "--from-graph", shared.GRAPHS, shared.INPUT_GRAPH_HELP),
        shared.PATCHED_SCRIPT,
        shared.ALLOW_MISMATCH,
        shared.ALLOW_OVERFLOW,
        *shared.WRITING,
    ],
)
def reshard(**options: Any) -> None:
    """Give a checkpoint another degree, layout or dtype."""
    convert("reshard", options)


@command(
    RUNNING,
    examples=[
        "run_pretraining.py --model MODEL --tp 4 --export tuned -- --input_files DATA --training.steps 1000",
        "run-inference.py --model MODEL --tp 4 --dry-run",
    ],
    parameters=[
        DescribedArgument("script", "A script in the folder of one of Graphcore's applications."),
        DescribedArgument(
            "script_arguments", "The script's own. They win over the preset.", metavar="[-- ARGUMENTS]...", nargs=-1
        ),
        value(Section.TASK, "--export FOLDER", "Write the trained model there for Hugging Face."),
        switch(Section.TASK, "--trial", "Allow a training run that neither saves nor exports."),
        value(Section.TASK, "--prompt-format TEXT", "A text in which {prompt} stands for each prompt."),
        value(
            Section.MODEL,
            "--model PATH_OR_ID",
            "A model or a checkpoint. A named model or a config.json gives random weights.",
            required=True,
        ),
        value(
            Section.MODEL,
            "--optimizer PATH|fresh",
            "Continue the run of this Trainer folder or torch file, or start at step 0.",
        ),
        shared.TOKENIZER,
        shared.STEP,
        shared.CONFIG,
        *shared.READING_A_SOURCE,
        shared.SALVAGE,
        *shared.DEGREES,
        choice(
            Section.SHARDING, "--dtype", shared.DTYPES, "The weights' dtype. Default: a checkpoint's own, or float16."
        ),
        switch(Section.RARE, "--requantize", "Accept the loss of decoding 4-bit weights."),
        value(
            Section.APPLICATION,
            "--preset NAME",
            "Take the training and execution settings from this preset of the application.",
        ),
        value(
            Section.APPLICATION,
            "--sequence-length N",
            "The session's sequence length. Default: a checkpoint's own, or else up to 1024.",
            int,
        ),
        value(Section.APPLICATION, "--skip-mend NAME", "Do not apply this mend. It may be repeated.", multiple=True),
        shared.ALLOW_MISMATCH,
        shared.ALLOW_OVERFLOW,
        *shared.INPUT_DEGREES,
        choice(Section.RARE, "--from-graph", shared.GRAPHS, shared.INPUT_GRAPH_HELP),
        switch(
            Section.OUTPUT,
            "--overwrite",
            "Replace an earlier export, and let the script save over earlier checkpoints.",
        ),
        switch(
            Section.OUTPUT,
            "--dry-run",
            "Print the preset and the mends, and make every check that needs no Poplar SDK.",
        ),
        shared.JOBS,
    ],
)
def launch(**options: Any) -> None:
    """Run one of Graphcore's scripts with your model.

    The script runs in this process, with its known faults mended and no file edited.
    Exit status: 0 if it ran, 1 if the script failed, 2 for a refusal.
    """
    run_script(options)


@command(
    CHECKING,
    examples=["checkpoint MODEL"],
    parameters=[
        shared.CHECKPOINT,
        shared.SOURCE,
        value(Section.TASK, "--text FILE", "UTF-8 text to run. Default: a built-in passage."),
        value(Section.TASK, "--optimizer PATH", "The torch optimizer that the checkpoint's state must equal."),
        shared.STEP,
        shared.CONFIG,
        *shared.READING_A_SOURCE,
        shared.SALVAGE,
        shared.ALLOW_MISMATCH,
        *shared.READING_A_CHECKPOINT,
        shared.JSON,
    ],
)
def verify(**options: Any) -> None:
    """Check a checkpoint against its source, without an IPU.

    It compares every element, and runs each layer both shard by shard and through transformers.

    Exit status: 0 if it passes, 1 if it fails, 2 for bad input.
    """
    examine("verify", options)


@command(
    CHECKING,
    examples=[
        'checkpoint --prompt "Once upon a time"',
        "checkpoint --text held-out.txt",
        "RUN_FOLDER --text held-out.txt",
    ],
    parameters=[
        DescribedArgument("checkpoint", shared.ANY_MODEL),
        value(Section.TASK, "--text FILE", "UTF-8 text to measure, or whose lines to classify."),
        value(Section.TASK, "--prompt TEXT", "A text to continue greedily."),
        switch(Section.TASK, "--chat", "Put the prompt into the model's chat template."),
        value(Section.TASK, "--max-new-tokens N", "The most tokens to add. Default: 20.", int),
        value(
            Section.TASK,
            "--sequence-length N",
            "The tokens in each window of --text. Default: 1024, or the positions if fewer.",
            int,
        ),
        shared.TOKENIZER,
        shared.STEP,
        shared.CONFIG,
        *shared.READING_A_SOURCE,
        shared.SALVAGE,
        shared.ALLOW_MISMATCH,
        *shared.READING_A_CHECKPOINT,
        shared.JSON,
    ],
)
def run(**options: Any) -> None:
    """Run a model on the CPU, to measure its loss or continue a prompt.

    With --text, a folder of checkpoints gives a row for each.
    Exit status: 0 if it ran, 1 if float16 overflows or a weight is not finite, 2 for bad input.
    """
    examine("run", options, shows_progress=True)


@command(
    CHECKING,
    examples=["checkpoint", "checkpoint --values", "RUN_FOLDER --values"],
    parameters=[
        DescribedArgument("path_or_id", "A Hugging Face model or a PopXL checkpoint."),
        switch(Section.TASK, "--values", "Also read every value, to check a run's health."),
        shared.STEP,
        shared.CONFIG,
        *shared.READING_A_SOURCE,
        *shared.READING_A_CHECKPOINT,
        shared.JOBS,
        shared.JSON,
    ],
)
def inspect(**options: Any) -> None:
    """Describe a model or a checkpoint, and check its shapes.

    A folder of checkpoints gives a row for each.
    With --values, the exit status is 1 if a value is not finite, or the checkpoint is not sound in another way.
    """
    examine("inspect", options, shows_progress=True)


@command(
    CHECKING,
    examples=["MODEL checkpoint"],
    parameters=[
        DescribedArgument("a", "A Hugging Face model or a PopXL checkpoint."),
        DescribedArgument("b", "Another, in any form."),
        value(Section.TASK, "--tolerance X", "Count a tensor as equal if its relative change is at most X.", float),
        shared.STEP,
        shared.CONFIG,
        *shared.READING_A_SOURCE,
        *shared.READING_A_CHECKPOINT,
        shared.JOBS,
        shared.JSON,
    ],
)
def diff(**options: Any) -> None:
    """Say whether two models are the same, and what has changed.

    Exit status: 0 if they are equal in the narrower dtype, 1 if not, 2 for bad input.
    """
    examine("diff", options)


@command(
    MAKING,
    examples=["config.json checkpoint --tp 4"],
    parameters=[
        DescribedArgument("preset_or_config", "A config, or one of the named models in docs/training.md."),
        shared.OUT,
        *shared.NEW_CHECKPOINT,
        shared.NEW_DTYPE,
        value(Section.MODEL, "--seed N", "The same seed gives the same model at every degree. Default: 42.", int),
        shared.CLASSES,
        choice(Section.MODEL, "--optimizer", ["fresh"], "Add Adam's state, all zero."),
        shared.PATCHED_SCRIPT,
        shared.ALLOW_MISMATCH,
        *shared.WRITING,
    ],
)
def init(**options: Any) -> None:
    """Write a freshly initialised PopXL checkpoint."""
    convert("init", options)


@command(
    MAKING,
    examples=["MODEL wider --tp 8"],
    parameters=[
        DescribedArgument("source", shared.ANY_MODEL),
        shared.OUT,
        value(Section.SHARDING, "--tp N", "The degree that is to divide the new head count.", int, required=True),
        shared.STEP,
        shared.CONFIG,
        *shared.READING_A_SOURCE,
        *shared.READING_A_CHECKPOINT,
        shared.SALVAGE,
        shared.WIDE_DTYPE,
        shared.FORMAT,
        *shared.WRITING,
    ],
)
def widen(**options: Any) -> None:
    """Add heads until their number is a multiple of --tp.

    The result is an ordinary Hugging Face model that computes the same logits.
    """
    convert("widen", options)


@command(
    MAKING,
    examples=["MODEL rescaled"],
    parameters=[
        DescribedArgument("source", shared.ANY_MODEL),
        shared.OUT,
        shared.STEP,
        shared.CONFIG,
        *shared.READING_A_SOURCE,
        *shared.READING_A_CHECKPOINT,
        shared.SALVAGE,
        shared.WIDE_DTYPE,
        shared.FORMAT,
        *shared.WRITING,
    ],
)
def rescale(**options: Any) -> None:
    """Make a model's activations fit float16.

    The result is an ordinary Hugging Face model that computes the same function. Its weights differ from SOURCE's, so
    verify a checkpoint against the result, and not against SOURCE.
    """
    convert("rescale", options)


@command(
    MAKING,
    examples=["recipe.yaml optimizer.lr=1e-4"],
    parameters=[
        DescribedArgument("recipe", "A YAML file, its name in --recipes, or a name with -f=NAME."),
        DescribedArgument("overrides", "Such as optimizer.lr=1e-4.", metavar="[KEY=VALUE]...", nargs=-1),
        value(Section.TASK, "--recipes FOLDER", "Where recipes are found by name. Default: here.", default="."),
        shared.NO_SYNC,
    ],
)
def finetune(recipe: str, overrides: Sequence[str], recipes: str, no_sync: bool) -> None:
    """Fine-tune a model with PyTorch, and save each epoch.

    This needs `pip install '.[train]'`.
    """
    with messages():
        from gptmap.training import get_finetuner, prepare_finetune_configs

        settings = prepare_finetune_configs(recipe, overrides, recipes)
        if no_sync:
            settings.trainer.sync = False
        folders = get_finetuner(settings, _print_epochs).train()
    announce(f"Wrote {folders[-1]}")


def _print_epochs(metrics: Mapping[str, float]) -> None:
    if "validation_loss" in metrics:
        announce("  ".join(f"{name.replace('_', ' ')} {figure:.5g}" for name, figure in metrics.items()))
