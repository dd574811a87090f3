"""What `launch` returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from gptmap.errors import printable
from gptmap.results.result import Result


@dataclass(frozen=True, repr=False)
class Launch(Result):
    """The result of `launch`: a script that has run or, in a dry run, has passed every check.

    Attributes:
        application: The name of Graphcore's application.
        script: The script's path.
        preset: The preset that gptmap gave the script, as YAML. The script's own arguments override it.
        mends: What each mend does, by its name.
        dry_run: Whether this was a dry run, which does not run the script.
        checkpoints: The checkpoints that it saved and has kept.
        export: The Hugging Face folder, if one was written.
    """

    _SHOWN = "application", "dry_run", "export"

    application: str
    script: Path
    preset: str
    mends: dict[str, str]
    dry_run: bool
    checkpoints: tuple[Path, ...]
    export: Path | None

    def __str__(self) -> str:
        lines = [f"{self.script.name} of the {self.application} application"]
        if self.dry_run:
            mends = [f"mend {name}: {summary}" for name, summary in self.mends.items()]
            lines += [
                "",
                self.preset,
                *(mends or ["It needs no mend."]),
                "",
                "Every check that needs no Poplar SDK has passed.",
            ]
        lines += [f"  saved {folder}" for folder in self.checkpoints]
        if self.export:
            lines.append(f"  exported {self.export}")
        return printable("\n".join(lines))
