"""The commands that only read."""

from typing import Optional

import typer
from typing_extensions import Annotated

import gptmap
from gptmap.cli import health_tables, heat_map, plan_table, printing
from gptmap.cli import options as o
from gptmap.cli.running import messages, show


def plan(
    source: o.Source,
    tp: o.Tp = None,
    tp2: o.Tp2 = None,
    attention_tp: o.AttentionTp = None,
    layout: o.Layout = None,
    dtype: o.NewDtype = None,
    sequence_length: o.SequenceLength = None,
    yaml: Annotated[bool, o.flag("--yaml", "Print an entry for the application's YAML file. It needs --tp.")] = False,
    name: Annotated[Optional[str], o.option("NAME", "What to call that entry.")] = None,
    config: o.Config = None,
    revision: o.Revision = None,
    prefix: o.Prefix = None,
    ignore: o.Ignore = None,
    adapter: o.Adapter = None,
    json: o.Json = False,
) -> None:
    """Say what a model comes to at each degree, from its headers."""
    with messages():
        result = gptmap.plan(
            source,
            tp=tp,
            tp2=tp2,
            attention_tp=attention_tp,
            layout=layout,
            dtype=dtype,
            sequence_length=sequence_length,
            yaml=yaml,
            name=name,
            config=config,
            revision=revision,
            prefix=prefix,
            ignore=ignore,
            adapter=adapter,
        )
    show(printing.as_json(result) if json else plan_table.plan(result))


def verify(
    checkpoint: o.Checkpoint,
    source: o.Source,
    text: Annotated[Optional[str], o.option("FILE", "UTF-8 text to run. Default: a built-in passage.")] = None,
    optimizer: Annotated[
        Optional[str], o.option("PATH", "The torch optimizer that the checkpoint's state must equal.")
    ] = None,
    config: o.Config = None,
    revision: o.Revision = None,
    prefix: o.Prefix = None,
    ignore: o.Ignore = None,
    adapter: o.Adapter = None,
    app_config: o.InputAppConfig = None,
    preset: o.InputPreset = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    graph: o.InputGraph = None,
    salvage: o.Salvage = False,
    allow_config_mismatch: o.AllowMismatch = False,
    json: o.Json = False,
) -> None:
    """Prove a checkpoint against its source, without an IPU.

    Compares every element, and runs the shards through the graph's arithmetic beside transformers' own layers.
    Exit status: 0 passes, 1 fails, 2 is bad input.
    """
    with messages():
        result = gptmap.verify(
            checkpoint,
            source,
            text=text,
            optimizer=optimizer,
            config=config,
            revision=revision,
            prefix=prefix,
            ignore=ignore,
            adapter=adapter,
            app_config=app_config,
            preset=preset,
            from_tp=from_tp,
            from_tp2=from_tp2,
            graph=graph,
            salvage=salvage,
            allow_config_mismatch=allow_config_mismatch,
        )
    show(printing.as_json(result) if json else printing.verification(result))
    raise typer.Exit(0 if result.passed else 1)


def inspect(
    path_or_id: Annotated[str, o.argument("PATH_OR_ID", "A Hugging Face model or a PopXL checkpoint.")],
    values: Annotated[bool, o.flag("--values", "Also read every value, to check a run's health.")] = False,
    config: o.Config = None,
    revision: o.Revision = None,
    prefix: o.Prefix = None,
    ignore: o.Ignore = None,
    adapter: o.Adapter = None,
    app_config: o.InputAppConfig = None,
    preset: o.InputPreset = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    graph: o.InputGraph = None,
    jobs: o.Jobs = None,
    json: o.Json = False,
) -> None:
    """Say what a model or checkpoint is, from its headers.

    With --values, the exit status is 1 if a value is not finite, or the optimizer's state is not sound.
    """
    with messages():
        result = gptmap.inspect(
            path_or_id,
            values=values,
            config=config,
            revision=revision,
            prefix=prefix,
            ignore=ignore,
            adapter=adapter,
            app_config=app_config,
            preset=preset,
            from_tp=from_tp,
            from_tp2=from_tp2,
            graph=graph,
            jobs=jobs,
        )
    as_text = health_tables.inspection_with_values if values else printing.inspection
    show(printing.as_json(result) if json else as_text(result))
    raise typer.Exit(1 if result.faults else 0)


def diff(
    a: Annotated[str, o.argument("A", "A Hugging Face model or a PopXL checkpoint.")],
    b: Annotated[str, o.argument("B", "Another, in any form.")],
    tolerance: Annotated[
        Optional[float], o.option("X", "Count a tensor as equal if its relative change is at most X.")
    ] = None,
    config: o.Config = None,
    revision: o.Revision = None,
    prefix: o.Prefix = None,
    ignore: o.Ignore = None,
    adapter: o.Adapter = None,
    app_config: o.InputAppConfig = None,
    preset: o.InputPreset = None,
    from_tp: o.FromTp = None,
    from_tp2: o.FromTp2 = None,
    graph: o.InputGraph = None,
    jobs: o.Jobs = None,
    json: o.Json = False,
) -> None:
    """Say whether two models are the same, and what has changed.

    Exit status: 0 if they are equal in the narrower dtype, 1 if not, 2 for bad input.
    """
    with messages():
        result = gptmap.diff(
            a,
            b,
            tolerance=tolerance,
            config=config,
            revision=revision,
            prefix=prefix,
            ignore=ignore,
            adapter=adapter,
            app_config=app_config,
            preset=preset,
            from_tp=from_tp,
            from_tp2=from_tp2,
            graph=graph,
            jobs=jobs,
        )
    show(printing.as_json(result) if json else heat_map.difference(result))
    raise typer.Exit(0 if result.equal else 1)
