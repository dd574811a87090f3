"""Telling apart the processes of a multi-host run, which Graphcore's `poprun` starts.

Every process fills its session and takes part in fetches. Only the first prints and writes files.
"""

from __future__ import annotations

import sys

from gptmap.errors import printable
from gptmap.execution.ranks import MpiGroup


def is_first_instance() -> bool:
    popdist = sys.modules.get("popdist")  # popxl-addons has imported it, except in a dry run
    return popdist is None or popdist.getInstanceIndex() == 0


def has_several_instances() -> bool:
    popdist = sys.modules.get("popdist")
    return popdist is not None and popdist.isPopdistEnvSet() and popdist.getNumInstances() > 1


def wait_for_all_instances() -> None:
    if has_several_instances():
        MpiGroup().gather(None)


def say(text: str) -> None:
    """Print a message of the launcher's own to standard error, with the prefix "gptmap:"."""
    if is_first_instance():
        print(f"gptmap: {printable(text)}", file=sys.stderr, flush=True)
