"""The two spellings of rotary settings. transformers 4 silently ignores the newer, so the older is kept."""

from __future__ import annotations

from typing import Mapping

from gptmap.errors import GptmapError
from gptmap.model.arithmetic import Departure, Severity


def respell_rotary(given: dict[str, object], older_keys: Mapping[str, str], where: str) -> None:
    """Turn `rope_parameters` into `rope_scaling` and the family's `older_keys`, in place. The newer spelling wins."""
    older, newer = given.pop("rope_scaling", {}), given.pop("rope_parameters", {})
    if not isinstance(older, Mapping) or not isinstance(newer, Mapping):
        raise GptmapError(f"rope_scaling and rope_parameters in {where} must be objects or null.")
    scaling = dict(newer or older)
    for key, older_key in older_keys.items():
        value = scaling.pop(key, None)
        if value is not None:
            given.pop(key, None)
            given[older_key] = value
    kind = scaling.get("rope_type", scaling.get("type"))
    is_scaled = kind != "default" if kind else "factor" in scaling
    if is_scaled:
        given["rope_scaling"] = {**scaling, "type": kind, "rope_type": kind} if newer else scaling


def scaling_departures(scaling: Mapping[str, object] | None) -> list[Departure]:
    if scaling is None:
        return []
    line = f"rope_scaling is {dict(scaling)!r}; the graph's rotary tables are not scaled, and must be scaled likewise"
    return [Departure("rope_scaling", None, Severity.ADAPT, line)]
