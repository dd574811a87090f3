"""The command line's spelling of the library's options."""

import shlex

from gptmap.spelling import Speller


class FlagSpeller(Speller):
    """Spells `pad_rows="mean"` as `--pad-rows mean`, and `sync=False` as `--no-sync`."""

    def option(self, name: str, value: object) -> str:
        flag = name.replace("_", "-")
        if value is False:
            return f"--no-{flag}"
        if value is None or value is True:
            return f"--{flag}"
        return f"--{flag} {shlex.quote(str(value))}"

    def command(self, name: str) -> str:
        return f"gptmap {name.replace('_', '-')}"
