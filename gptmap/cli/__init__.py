"""The command line: it parses, calls the API and prints."""

import atexit
import gc
from typing import Optional

import typer
from typing_extensions import Annotated

from gptmap.cli import commands
from gptmap.cli.process import prepare_process, show
from gptmap.version import __version__

# Plain help, since Rich's takes twice as long to appear.
app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(commands.plan)
app.command("to-ipu")(commands.to_ipu)
app.command("to-hf")(commands.to_hf)
app.command()(commands.reshard)
app.command()(commands.verify)
app.command()(commands.inspect)
app.command()(commands.diff)
app.command()(commands.widen)
app.command()(commands.init)
app.command()(commands.finetune)


def _print_version(wanted: bool) -> None:
    if wanted:
        show(f"gptmap {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        Optional[bool], typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = None,
) -> None:
    """Move language-model weights between Hugging Face and tensor-parallel PopXL sessions.

    Exit status: 0 done, 1 a check failed, 2 bad input.
    """


def main() -> None:
    prepare_process()
    # Collecting garbage while torch and transformers are imported, and again at exit, takes over a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app(prog_name="gptmap")
