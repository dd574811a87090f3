"""The `to_state_dict` function, which reads a PopXL session or checkpoint into torch tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, get_args

from gptmap.bridge.popxl_source import CheckpointOptions, PopxlLike, open_popxl
from gptmap.bridge.runs import at_step
from gptmap.errors import os_errors, require
from gptmap.huggingface import live
from gptmap.ipu.probe import with_epsilon_check
from gptmap.kinds import (
    ConfigLike,
    ExportDtype,
    GraphName,
    PathLike,
    StepChoice,
    check_choice,
    checked_arguments,
    dtype_name,
    options_of,
)

if TYPE_CHECKING:
    import torch


@os_errors()
def to_state_dict(
    session_or_checkpoint: PopxlLike,
    config: ConfigLike | None = None,
    *,
    dtype: ExportDtype | None = None,
    step: StepChoice | None = None,
    app_config: PathLike | None = None,
    preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    graph: GraphName | None = None,
    salvage: bool = False,
    allow_config_mismatch: bool = False,
) -> dict[str, torch.Tensor]:
    """Read a session or a checkpoint into the state dict of its transformers class.

    Args:
        session_or_checkpoint: A live session, or a PopXL checkpoint's folder.
        config: The model's config, where the checkpoint has no gptmap.json: a path, a Hub id, a dict or a transformers
            config.
        dtype: The tensors' dtype. Default: the checkpoint's.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of the preset in `app_config`. You can leave it out if only one matches the checkpoint.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.
        graph: Whether a two-dimensional checkpoint is for the "stock" or the "corrected" graph, if its files do not
            say.
        salvage: Accept a checkpoint that is out of date, mixes two saves, or is larger than its config says.
        allow_config_mismatch: Accept a config that the stock graph does not support, because you have changed the graph
            to match it.

    Returns:
        Copies of the weights, under the names that `load_state_dict` expects.

    Raises:
        MismatchError: The variables are not those that the config describes.
        GptmapError: The input or an option is wrong, or torch is not installed.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> {tensor.dtype for tensor in gptmap.to_state_dict(start, dtype="float32").values()}
    {torch.float32}
    """
    arguments = checked_arguments(
        locals(), CheckpointOptions, own="session_or_checkpoint dtype step allow_config_mismatch"
    )
    options = options_of(CheckpointOptions, arguments)
    require("to_state_dict", "torch")
    dtype = dtype_name(dtype)
    check_choice("dtype", dtype, get_args(ExportDtype))
    (session_or_checkpoint,) = at_step(step, session_or_checkpoint)
    source = open_popxl(session_or_checkpoint, options)
    source.check_config(allow_config_mismatch)
    model, sharding = source.read()
    with_epsilon_check(model, source.settings).run_checks()
    return live.state_dict(model, dtype or sharding.dtype)
