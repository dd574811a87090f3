"""The commands that only read."""

from typing import Optional

import typer
from typing_extensions import Annotated

import gptmap
from gptmap.cli import options as o
from gptmap.cli import printing
from gptmap.cli.running import messages, show


def verify(
    checkpoint: o.Checkpoint,
    source: o.Source,
    text: Annotated[Optional[str], o.option("FILE", "UTF-8 text to run. Default: a built-in passage.")] = None,
    config: o.Config = None,
    revision: o.Revision = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    allow_config_mismatch: o.AllowMismatch = False,
    json: o.Json = False,
) -> None:
    """Prove a checkpoint against its source, without an IPU.

    Runs the shards through the graphs' arithmetic and compares each layer with transformers' own.
    Exit status: 0 passes, 1 fails, 2 is bad input.
    """
    options = {name: value for name, value in locals().items() if name != "json"}
    with messages():
        result = gptmap.verify(**options)
    show(printing.as_json(result) if json else printing.verification(result))
    raise typer.Exit(0 if result.passed else 1)


def inspect(
    path_or_id: Annotated[str, o.argument("PATH_OR_ID", "A Hugging Face model or a PopXL checkpoint.")],
    config: o.Config = None,
    revision: o.Revision = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    json: o.Json = False,
) -> None:
    """Say what a model or checkpoint is, from its headers."""
    with messages():
        result = gptmap.inspect(path_or_id, config=config, revision=revision, from_tp=from_tp, from_tp2=from_tp2)
    show(printing.as_json(result) if json else printing.inspection(result))
