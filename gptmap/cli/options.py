"""Arguments and options, each declared once. The API checks their values."""

from typing import Any, Iterable, Optional

import typer
from typing_extensions import Annotated

from gptmap.model import ARCHITECTURES

LAYOUTS = list(dict.fromkeys(layout.name for entry in ARCHITECTURES.values() for layout in entry.layouts))


def option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def choice(values: Iterable[str], help: str, metavar: Optional[str] = None) -> Any:
    return typer.Option(
        metavar=metavar or "|".join(values), help=help, show_default=False, autocompletion=lambda: values
    )


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


Source = Annotated[str, argument("SOURCE", "A Hub id, a model's folder or one weights file.")]
Checkpoint = Annotated[str, argument("CHECKPOINT", "A PopXL checkpoint or memory-mapped folder.")]
Out = Annotated[str, argument("OUT", "The folder to create.")]

Tp = Annotated[Optional[int], option("N", "The tensor-parallel degree. It must divide the heads.")]
Tp2 = Annotated[Optional[int], option("N", "The second degree, of gpt2-pretraining-2d.")]
Layout = Annotated[Optional[str], choice(LAYOUTS, f"{', '.join(LAYOUTS)}. Default: follows the model.", "NAME")]
NewDtype = Annotated[Optional[str], choice(("float16", "float32"), "Default: float16.")]
KeptDtype = Annotated[Optional[str], choice(("float16", "float32"), "Default: the checkpoint's.")]
PadRows = Annotated[
    Optional[str],
    choice(("mean", "zero"), "The word embedding's padding. Default: mean where the graph can choose it, else zero."),
]
Seed = Annotated[Optional[int], option("N", "Seeds new tokens and a new score head. Default: 42.")]
Classes = Annotated[Optional[int], option("N", "The classes of a new score head. Default: 3.")]
QuantizeGroup = Annotated[Optional[int], option("G", "Quantise GPT-J to 4 bits in groups of G; 0 for none.")]
QuantizeDim = Annotated[Optional[int], option("-1|0", "Group along outputs (-1, the default) or inputs (0).")]
Memmap = Annotated[bool, flag("--memmap", "Write the flat, headerless folder that the 2D application maps.")]
AppConfig = Annotated[Optional[str], option("FILE", "The application's YAML file. Flags win over its preset.")]
Preset = Annotated[Optional[str], option("NAME", "The preset in --app-config.")]

Config = Annotated[Optional[str], option("PATH_OR_ID", "The model's config, where the input has none.")]
Revision = Annotated[Optional[str], option("R", "A branch, tag or commit on the Hub.")]
FromTp = Annotated[Optional[int], option("N", "The degree of headerless files without gptmap.json.")]
FromTp2 = Annotated[Optional[int], option("N", "Their second degree.")]
AllowMismatch = Annotated[bool, flag("--allow-config-mismatch", "Accept a config that the stock graph cannot compute.")]

Overwrite = Annotated[bool, flag("--overwrite", "Replace OUT if it is a checkpoint or empty.")]
DryRun = Annotated[bool, flag("--dry-run", "Check and print the plan; write nothing.")]
Resume = Annotated[bool, flag("--resume", "Continue an interrupted run.")]
Jobs = Annotated[Optional[int], option("N", "Threads. Default: one per core, up to 16.")]
Mpi = Annotated[bool, flag("--mpi", "Share the work among the ranks of mpiexec.")]
Json = Annotated[bool, flag("--json", "Print JSON.")]
