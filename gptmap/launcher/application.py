"""The types that describe an application to the launcher, and the patches that fix its faults."""

from __future__ import annotations

import re
import tokenize
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, NamedTuple

from gptmap.errors import GptmapError
from gptmap.ipu.sharding import STOCK
from gptmap.model.config import ModelConfig, ModelType

KNOWN_COMMIT = "3cc8f81"  # of graphcore/examples
APPLICATION_EPSILON = 1e-6  # every training application gives this to Adam

# Takes the function that it replaces, and then that function's arguments.
Wrapper = Callable[..., Any]
# Returns whether the code has the fault, in which case it has registered its changes.
Mend = Callable[["Changes"], bool]


class Job(NamedTuple):
    """One task of an application, such as pretraining, with the published scripts that do it."""

    scripts: tuple[str, ...]
    builder: str  # the module, and the function in it, that builds the session
    yaml: str  # the file in config/ that has its presets
    layout: str
    mends: tuple[Mend, ...] = ()
    trains: bool = False
    counts_steps: bool = True  # if not, it trains for whole epochs, and always starts at step 0
    needs_tokenizer: bool = True
    reads_prompts: bool = False
    generates: bool = False  # its loop feeds one batch at a time to several IPUs
    globs_load: bool = False  # it reads checkpoint.load as a pattern
    labels: tuple[str, ...] = ()  # the classes that the published script trains a new head for


class ExampleApplication(NamedTuple):
    """An application in graphcore/examples."""

    title: str
    model_type: ModelType  # the one that it was written for
    config_class: str
    sign: str  # a pattern that only this application's config/config.py has
    setup: str  # the function in utils/setup.py that parses the command line
    jobs: tuple[Job, ...]
    mapping: str = "modelling.hf_mapping"  # the module, or the class, that has its hf_mapping functions
    memmap_setting: str = ""  # the path of memmap_dir in its config, if it maps a folder
    # Refuses the settings with which the published code fails.
    check: Callable[[Any, ModelConfig], None] = lambda config, model: None


@dataclass
class Changes:
    """Collects the patches that the mends want to apply in one launch.

    Nothing is patched yet at that point, so the mends can be chosen without the Poplar SDK.
    """

    script: Path
    job: Job
    model: ModelConfig
    prompt_format: str = "{prompt}"
    wanted_epsilon: float = APPLICATION_EPSILON  # that of the optimizer whose state is loaded

    wrappers: list[tuple[str, Wrapper]] = field(default_factory=list)
    script_wrappers: dict[str, Wrapper] = field(default_factory=dict)
    on_start: list[Callable[[], None]] = field(default_factory=list)
    on_config: list[Callable[[Any], None]] = field(default_factory=list)
    on_tokenizer: list[Callable[[Any, Any], None]] = field(default_factory=list)  # each also takes the config

    # What the sessions will be like.
    graph: str = STOCK
    epsilon: float = APPLICATION_EPSILON
    lists_optimizer: bool = False  # the state has Adam's variables, although the published code leaves them out

    def wrap(self, target: str, wrapper: Wrapper) -> None:
        """Replace a function of an imported module, named as `package.module:Class.method`."""
        self.wrappers.append((target, wrapper))

    def script_has(self, pattern: str) -> bool:
        """Whether the launched script's code matches the pattern."""
        return bool(re.search(pattern, read_code(self.script)))

    def expect(self, file: str, pattern: str) -> None:
        """Refuse to go on unless a file of the application contains the code that a mend relies on."""
        self.has_fault(file, faulty=pattern, mended=pattern)

    def has_fault(self, file: str | Path, faulty: str, mended: str) -> bool:
        """Whether a file of the application still has a fault, judged by two regular expressions.

        The answer is False if `mended` matches, and True if only `faulty` does. If neither matches, the code is unknown
        and is refused.
        """
        path = self.script.parent / file
        code = read_code(path) if path.is_file() else ""
        if re.search(mended, code):
            return False
        if re.search(faulty, code):
            return True
        raise UnknownCodeError(path)


class UnknownCodeError(GptmapError):
    """An application's code is neither as Graphcore published it, nor mended in a way that gptmap recognises."""

    def __init__(self, where: object) -> None:
        super().__init__(f"{where} is not as gptmap knows it from graphcore/examples at commit {KNOWN_COMMIT}.")


def read_code(path: Path) -> str:
    """Return a Python file's code with its formatting normalised, so that mends can search it.

    Each statement is one line, with double quotes and no comments. Spaces remain only between words.
    """
    parts: list[str] = []
    previous = None
    try:
        with tokenize.open(path) as file:
            for token in tokenize.generate_tokens(file.readline):
                if token.type in (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT):
                    continue
                if token.type == previous == tokenize.NAME:
                    parts.append(" ")
                parts.append("\n" if token.type == tokenize.NEWLINE else token.string.replace("'", '"'))
                previous = token.type
    except (SyntaxError, UnicodeDecodeError, tokenize.TokenError) as error:
        raise GptmapError(f"{path} is not Python code: {error}.") from error
    return "".join(parts)


def name_of(mend: Mend) -> str:
    return mend.__name__.replace("_", "-")


def summary_of(mend: Mend) -> str:
    """Return the first line of a mend's docstring."""
    return (mend.__doc__ or "").partition("\n")[0]
