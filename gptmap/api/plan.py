"""How a model can be run."""

from __future__ import annotations

from gptmap.errors import GptmapError, os_errors
from gptmap.huggingface.source import Choice, Reading, open_source
from gptmap.ipu.target import Degrees, Room, Target
from gptmap.kinds import (
    ConfigLike,
    Dtype,
    Globs,
    PathLike,
    TorchLike,
)
from gptmap.spelling import command, option
from gptmap.workflows.degree_plans import Plan, plan_of
from gptmap.workflows.popxl_sources import is_popxl


@os_errors()
def plan(
    source: TorchLike,
    *,
    tp: int | None = None,
    tp2: int | None = None,
    attention_tp: int | None = None,
    layout: str | None = None,
    dtype: Dtype | None = None,
    sequence_length: int | None = None,
    yaml: bool = False,
    name: str | None = None,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
) -> Plan:
    """Say what a Hugging Face model comes to at each degree that fits it, from its headers alone.

    Args:
        source: A Hub id, a folder, a weights file, an adapter, a transformers model, or a state dict with `config`.
        tp: Plan for this degree alone.
        tp2: The second degree, of a two-dimensional layout. It cuts the hidden size.
        attention_tp: How many ways to cut attention, where the family's graph can. Default: the most that fit.
        layout: The name of the application's layout. Default: follows the model.
        dtype: Of the weights. Default: "float16".
        sequence_length: The session's, for a family whose variables depend on it. Default: 2048.
        yaml: Also give an entry for the application's YAML file. It needs `tp`.
        name: What to call that entry. Default: the model type and the degree.
        config: The model's config, where the source has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit on the Hub.
        prefix: Take the model whose tensors lie under this name, out of several.
        ignore: Globs of tensors to drop, such as a value head's.
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.

    Returns:
        The sizes at each degree, and what the stock graph cannot compute.

    Raises:
        MismatchError: The tensors are not those that the config describes.
        GptmapError: The input or an option is wrong, or the degree does not fit.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> model = gptmap.to_hf(start, "model").path
    >>> [degree.tp for degree in gptmap.plan(model).degrees]
    [1, 2, 4]
    """
    if (yaml or attention_tp is not None) and tp is None:
        raise GptmapError(f"{option('yaml', True) if yaml else option('attention_tp')} needs {option('tp')}.")
    if name is not None and not yaml:
        raise GptmapError(f"{option('name')} names the entry that {option('yaml', True)} gives. Pass both.")
    if is_popxl(source):
        raise GptmapError(f"The source is in a PopXL layout already. See {command('inspect')}.")
    choice = Choice(prefix=prefix, ignore=ignore, adapter=adapter)
    opened = open_source(source, Reading(config, revision, choice, headers_only=True))
    degrees = Degrees(tp=tp, tp2=tp2, attention_tp=attention_tp)
    target = Target(degrees, layout=layout, dtype=dtype, room=Room(sequence_length=sequence_length))
    return plan_of(opened, target, yaml, name)
