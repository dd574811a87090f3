"""Tables, layouts, configs and shard geometry. Nothing here reads or writes a file."""

from gptmap.errors import GptmapError
from gptmap.model.gpt2 import GPT2
from gptmap.model.gptj import GPTJ
from gptmap.model.table import Architecture, Layout

ARCHITECTURES = {architecture.model_type: architecture for architecture in (GPT2, GPTJ)}


def find_layout(architecture: Architecture, name: str) -> Layout:
    for layout in architecture.layouts:
        if layout.name == name:
            return layout
    names = ", ".join(dict.fromkeys(layout.name for layout in architecture.layouts))
    raise GptmapError(f"{architecture.title} has no layout {name!r}.\nIts layouts: {names}.")
