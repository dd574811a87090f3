"""The command line: it parses, calls the API and prints."""

import atexit
import gc
import sys
from itertools import chain
from typing import Optional

import typer
from typing_extensions import Annotated

from gptmap.cli import commands
from gptmap.cli.help_pages import COMMAND_GROUPS, CommandHelp, MainHelp
from gptmap.cli.process import prepare_process, show
from gptmap.version import __version__

# Plain help, since Rich's takes twice as long to appear.
app = typer.Typer(cls=MainHelp, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for name in chain(*COMMAND_GROUPS.values()):
    app.command(name, cls=CommandHelp)(getattr(commands, name.replace("-", "_")))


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
    # Typer takes a noticeable time to build each command, and only one is run.
    named = [command for command in app.registered_commands if [command.name] == sys.argv[1:2]]
    app.registered_commands = named or app.registered_commands
    # Collecting garbage while torch and transformers are imported, and again at exit, takes over a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app(prog_name="gptmap")
