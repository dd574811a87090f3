"""The arguments and options that several commands share. The public functions check them and supply defaults."""

from __future__ import annotations

from typing import Any, Callable, Iterable, get_args

from gptmap import kinds
from gptmap.cli.help_pages import PATH, DescribedArgument, GroupedOption, Section, layout_names


def value(section: Section, usage: str, help: str, kind: type = str, **settings: Any) -> GroupedOption:
    """Declare an option that takes a value. `usage` is how the help shows it, such as `--tp N`."""
    name, _, metavar = usage.partition(" ")
    is_path = metavar.startswith(("PATH", "FILE", "FOLDER"))
    return GroupedOption(section, name, metavar=metavar, help=help, type=PATH if is_path else kind, **settings)


def switch(section: Section, name: str, help: str) -> GroupedOption:
    return GroupedOption(section, name, help=help, is_flag=True)


def choice(section: Section, name: str, values: Iterable[str], help: str) -> GroupedOption:
    return value(section, f"{name} {'|'.join(values)}", help, shell_complete=_completer(lambda: values))


def _completer(values: Callable[[], Iterable[str]]) -> Callable[[object, object, str], list[str]]:
    return lambda context, option, start: [word for word in values() if word.startswith(start)]


DTYPES = get_args(kinds.Dtype)
EXPORT_DTYPES = get_args(kinds.ExportDtype)
GRAPHS = get_args(kinds.GraphName)

SOURCE = DescribedArgument("source", "A Hub id, a model's folder, one weights file, a sharded run, or a LoRA adapter.")
ANY_MODEL = "A Hugging Face model in any form, or a PopXL checkpoint."
CHECKPOINT = DescribedArgument("checkpoint", "A PopXL checkpoint or a memory-mapped folder.")
OUT = DescribedArgument("out", "The folder to create.")

# The form of a PopXL checkpoint.
DEGREES = (
    value(Section.SHARDING, "--tp N", "The tensor-parallel degree: how many IPUs share each layer.", int),
    value(
        Section.SHARDING, "--tp2 N", "The second degree of a two-dimensional layout, which splits the hidden size.", int
    ),
    value(Section.SHARDING, "--attention-tp N", "Split attention fewer ways than --tp, if the family allows.", int),
)
LAYOUT = value(
    Section.SHARDING,
    "--layout NAME",
    "The layout to write, from the list below. Default: the one that suits the input.",
    shell_complete=_completer(layout_names),
)
SEQUENCE_LENGTH = value(
    Section.APPLICATION,
    "--sequence-length N",
    "The session's sequence length. --memmap and a sliding window need it. Default: the preset's or the input's.",
    int,
)
PRESET = (
    value(Section.APPLICATION, "--app-config FILE", "The application's YAML file. Flags win over its preset."),
    value(Section.APPLICATION, "--preset NAME", "The preset in --app-config that is to load the output."),
)
NEW_CHECKPOINT = (
    *DEGREES,
    value(
        Section.SHARDING,
        "--dp N",
        "The run's data-parallel degree. Default: the preset's, else the input's, else 1 where that is safe.",
        int,
    ),
    LAYOUT,
    choice(
        Section.SHARDING,
        "--pad-rows",
        get_args(kinds.PadRows),
        "What padding tokens hold. Default: the mean, in the weight that gives the logits.",
    ),
    *PRESET,
    SEQUENCE_LENGTH,
    choice(
        Section.APPLICATION,
        "--graph",
        GRAPHS,
        "The two-dimensional graph to write for. Default: the input's, else stock.",
    ),
    switch(Section.APPLICATION, "--memmap", "Write a memory-mapped folder, for a two-dimensional application."),
)
NEW_DTYPE = choice(Section.SHARDING, "--dtype", DTYPES, "The weights' dtype. Default: float16.")
SEED = value(Section.MODEL, "--seed N", "The seed for new tokens and a new score head. Default: 42.", int)
CLASSES = value(
    Section.MODEL, "--classes N", "The number of classes of a new score head. Default: the config's, or 3.", int
)
QUANTIZATION = (
    value(
        Section.SHARDING,
        "--quantize-group G",
        "Quantise to 4 bits in groups of G, where the graph can; 0 for not.",
        int,
    ),
    value(Section.SHARDING, "--quantize-dim -1|0", "Group along outputs (-1, the default) or inputs (0).", int),
)

# The form of a Hugging Face model.
WIDE_DTYPE = choice(Section.OUTPUT, "--dtype", EXPORT_DTYPES, "The weights' dtype. Default: float32.")
FORMAT = choice(
    Section.OUTPUT, "--format", get_args(kinds.FileFormat), "transformers 4.18 needs bin. Default: safetensors."
)

# Describing the input.
CONFIG = value(Section.MODEL, "--config PATH_OR_ID", "The model's Hugging Face config, where the input has none.")
STEP = value(Section.MODEL, "--step N|latest", "Choose this checkpoint, where the input is a folder of several.")
TOKENIZER = value(Section.MODEL, "--tokenizer PATH_OR_ID", "Use this tokenizer in place of the model's own.")
READING_A_SOURCE = (
    value(Section.MODEL, "--revision R", "A branch, tag or commit on the Hub."),
    value(
        Section.RARE, "--prefix TEXT", "If the source holds several models, take the one whose names start with this."
    ),
    value(Section.RARE, "--ignore GLOB", "Drop tensors of these names. It may be repeated.", multiple=True),
    value(Section.MODEL, "--adapter PATH_OR_ID", "Merge this PEFT LoRA adapter."),
)
INPUT_PRESET_HELP = "The preset that saved it. Default: the one that fits its shapes."
INPUT_GRAPH_HELP = "The two-dimensional graph that the checkpoint is for, where its files do not show that."
INPUT_DEGREES = (
    value(Section.RARE, "--from-tp N", "The degree of memory-mapped files.", int),
    value(Section.RARE, "--from-tp2 N", "The second degree of such a folder.", int),
)
READING_A_CHECKPOINT = (
    value(Section.UNRECORDED, "--app-config FILE", "In place of --config, the YAML file of the application."),
    value(Section.UNRECORDED, "--preset NAME", INPUT_PRESET_HELP),
    *INPUT_DEGREES,
    choice(Section.RARE, "--graph", GRAPHS, INPUT_GRAPH_HELP),
)

# Taking what is refused by default.
SALVAGE = switch(Section.RARE, "--salvage", "Accept a checkpoint that is stale, mixed or larger than its config.")
ALLOW_MISMATCH = switch(
    Section.RARE, "--allow-config-mismatch", "Accept settings that Graphcore's graph lacks, since you changed it."
)
PATCHED_SCRIPT = switch(
    Section.RARE, "--patched-script", "Confirm that your script lists its optimizer in session.state."
)
ALLOW_OVERFLOW = switch(Section.RARE, "--allow-overflow", "Do not check that the activations fit float16.")

# Running.
NO_SYNC = switch(
    Section.OUTPUT, "--no-sync", "Do not wait for the disk: faster, but a power cut may damage the output."
)
JOBS = value(Section.OUTPUT, "--jobs N", "Threads. Default: one for each core, up to 16.", int)
JSON = switch(Section.OUTPUT, "--json", "Print one JSON object, and nothing else.")
WRITING = (
    JSON,
    switch(Section.OUTPUT, "--overwrite", "Replace OUT if it holds only one checkpoint or model, or is empty."),
    switch(Section.OUTPUT, "--dry-run", "Check, print what would be written, and write nothing."),
    switch(Section.OUTPUT, "--resume", "Continue an interrupted run."),
    NO_SYNC,
    JOBS,
    switch(Section.RARE, "--mpi", "Share the work among the processes that mpiexec started."),
)
