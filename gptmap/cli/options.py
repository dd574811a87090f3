"""Arguments and options, each declared once. The API checks their values."""

from typing import TYPE_CHECKING, Iterable, List, Optional, Tuple, get_args

import typer
from typing_extensions import Annotated

from gptmap import kinds

if TYPE_CHECKING:
    from gptmap.kinds import Dtype, ExportDtype, FileFormat
    from gptmap.kinds import GraphName as GraphName
    from gptmap.kinds import PadRows as PadRowsName
else:  # older releases of Typer know no Literal
    Dtype = ExportDtype = FileFormat = GraphName = PadRowsName = str


def option(metavar: str, help: str) -> object:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def choice(values: Iterable[str], help: str) -> object:
    return typer.Option(metavar="|".join(values), help=help, show_default=False, autocompletion=lambda: values)


def flag(name: str, help: str) -> object:
    return typer.Option(name, help=help)


def argument(metavar: str, help: str) -> object:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def layout_names() -> List[str]:
    from gptmap.architectures import MODEL_TYPES  # only now, since the help should not wait for numpy

    return list(dict.fromkeys(layout.name for entry in MODEL_TYPES for layout in entry.table.layouts))


DTYPES, GRAPHS = get_args(kinds.Dtype), get_args(kinds.GraphName)

Source = Annotated[str, argument("SOURCE", "A Hub id, a model's folder, one weights file, or a LoRA adapter.")]
Checkpoint = Annotated[str, argument("CHECKPOINT", "A PopXL checkpoint or a memory-mapped folder.")]
Out = Annotated[str, argument("OUT", "The folder to create.")]

# The form of a PopXL checkpoint.
Tp = Annotated[Optional[int], option("N", "The tensor-parallel degree: how many IPUs share each layer.")]
Tp2 = Annotated[Optional[int], option("N", "The second degree, of a two-dimensional layout. It cuts the hidden size.")]
AttentionTp = Annotated[Optional[int], option("N", "Cut attention fewer ways than --tp, where the graph can.")]
Dp = Annotated[
    Optional[int],
    option("N", "The run's data-parallel degree. Default: the preset's, else the input's, else 1 where that is safe."),
]
Layout = Annotated[
    Optional[str],
    typer.Option(
        metavar="NAME",
        help="Which application's variables to have. Default: follows the input.",
        show_default=False,
        autocompletion=layout_names,
    ),
]
NewGraph = Annotated[
    Optional[GraphName],
    choice(GRAPHS, "The two-dimensional graph to write for. Default: the input's, else stock."),
]
NewDtype = Annotated[Optional[Dtype], choice(DTYPES, "Of the weights. Default: float16.")]
KeptDtype = Annotated[Optional[Dtype], choice(DTYPES, "Of the weights. Default: the checkpoint's.")]
SequenceLength = Annotated[
    Optional[int],
    option("N", "The session's. Mapped files and a sliding window need it. Default: the preset's or the input's."),
]
PadRows = Annotated[
    Optional[PadRowsName],
    choice(
        get_args(kinds.PadRows), "What padding tokens hold. Default: the mean, in the weight that gives the logits."
    ),
]
Seed = Annotated[Optional[int], option("N", "Seeds new tokens and a new score head. Default: 42.")]
Classes = Annotated[
    Optional[int], option("N", "The classes of a new score head. Default: as the config has labels, or 3.")
]
QuantizeGroup = Annotated[
    Optional[int], option("G", "Quantise to 4 bits in groups of G, where the graph can; 0 for not.")
]
QuantizeDim = Annotated[Optional[int], option("-1|0", "Group along outputs (-1, the default) or inputs (0).")]
Memmap = Annotated[bool, flag("--memmap", "Write the flat folder that a two-dimensional application maps into memory.")]
AppConfig = Annotated[Optional[str], option("FILE", "The application's YAML file. Flags win over its preset.")]
Preset = Annotated[Optional[str], option("NAME", "The preset in --app-config that is to load the output.")]

# The form of a Hugging Face model.
HfDtype = Annotated[
    Optional[ExportDtype],
    choice(get_args(kinds.ExportDtype), "Of the weights. Default: that of --like, else the checkpoint's."),
]
WideDtype = Annotated[ExportDtype, choice(get_args(kinds.ExportDtype), "Of the weights. Default: float32.")]
Format = Annotated[FileFormat, choice(get_args(kinds.FileFormat), "transformers 4.18 needs bin. Default: safetensors.")]
Lr = Annotated[Optional[float], option("X", "The optimizer's learning rate. Default: as recorded.")]
Betas = Annotated[Optional[Tuple[float, float]], option("X Y", "Its betas. Default: as recorded, or 0.9 0.999.")]
Eps = Annotated[Optional[float], option("X", "Its epsilon. Default: as recorded, or 1e-6.")]
WeightDecay = Annotated[Optional[float], option("X", "Its decay of the matrices. Default: as recorded, or 0.01.")]

# Describing the input.
Config = Annotated[Optional[str], option("PATH_OR_ID", "The model's Hugging Face config, where the input has none.")]
Revision = Annotated[Optional[str], option("R", "A branch, tag or commit on the Hub.")]
Prefix = Annotated[Optional[str], option("TEXT", "Take the model whose tensors lie under this name, out of several.")]
Ignore = Annotated[Optional[List[str]], option("GLOB", "Drop tensors of these names. It may be repeated.")]
Adapter = Annotated[Optional[str], option("PATH_OR_ID", "Merge this PEFT LoRA adapter.")]
InputAppConfig = Annotated[
    Optional[str], option("FILE", "In place of --config, the YAML file of the application that saved the checkpoint.")
]
InputPreset = Annotated[
    Optional[str], option("NAME", "The preset that saved it. Default: the one that fits its shapes.")
]
FromTp = Annotated[Optional[int], option("N", "The degree of memory-mapped files that have no gptmap.json.")]
FromTp2 = Annotated[Optional[int], option("N", "Their second degree.")]
InputGraph = Annotated[
    Optional[GraphName],
    choice(GRAPHS, "The two-dimensional graph that the checkpoint is for, where its files do not show that."),
]
Salvage = Annotated[bool, flag("--salvage", "Take a checkpoint that is stale, mixed or larger than its config.")]
AllowMismatch = Annotated[
    bool, flag("--allow-config-mismatch", "Say that your graph or script is adapted to what the stock one lacks.")
]

AllowOverflow = Annotated[bool, flag("--allow-overflow", "Do not check that the activations fit float16.")]

# Running.
Overwrite = Annotated[bool, flag("--overwrite", "Replace OUT if it is one checkpoint, or empty.")]
DryRun = Annotated[bool, flag("--dry-run", "Check, print what would be written, and write nothing.")]
Resume = Annotated[bool, flag("--resume", "Continue an interrupted run.")]
NoSync = Annotated[bool, flag("--no-sync", "Do not wait for the disk: faster, but a power cut may damage the output.")]
Jobs = Annotated[Optional[int], option("N", "Threads. Default: one for each core, up to 16.")]
Mpi = Annotated[bool, flag("--mpi", "Share the work among the processes that mpiexec started.")]
Json = Annotated[bool, flag("--json", "Print JSON.")]
