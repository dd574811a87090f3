"""The command line, which parses arguments, calls the public functions and prints their results."""

from gptmap.cli.commands import app
from gptmap.cli.process import prepare_process, reporting_bugs

__all__ = ["app", "main"]


def main() -> None:
    prepare_process()
    with reporting_bugs():
        app(prog_name="gptmap")
