"""A script in the folder of one of Graphcore's applications: recognising it, and running it in this process."""

from __future__ import annotations

import ast
import builtins
import os
import re
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Iterator, Mapping, Sequence

from gptmap.errors import GptmapError, command, option
from gptmap.kinds import PathLike
from gptmap.launcher import bloom, dolly, gpt2, gpt3, gptj, llama, t5
from gptmap.launcher.application import ExampleApplication, Job, Wrapper, read_code
from gptmap.model.table import Layout

APPLICATIONS: tuple[ExampleApplication, ...] = tuple(
    module.APPLICATION for module in (gpt2, gpt3, gptj, t5, llama, dolly, bloom)
)
# The script's options that the launcher takes over, with its own in their place.
TAKEN_OVER = {"--config": "preset", "--hf_model": "model"}


@dataclass(frozen=True)
class Script:
    """A script to launch, with its command-line arguments, its application, and whether it trains or generates."""

    path: Path
    arguments: tuple[str, ...]
    application: ExampleApplication
    job: Job

    @property
    def is_published(self) -> bool:
        return self.path.name in self.job.scripts

    @property
    def layout(self) -> Layout:
        return self.application.model_type.layout_named(self.job.layout)

    @contextmanager
    def environment(self) -> Iterator[None]:
        """Set up imports and `sys.argv` within the block as `python SCRIPT` would.

        All applications give their modules the same names, so those are imported afresh, and forgotten afterwards.
        """
        folder = self.path.parent
        own_names = {file.stem for file in folder.glob("*.py")} | {file.parent.name for file in folder.glob("*/*.py")}

        def take_out_modules() -> dict[str, ModuleType]:
            return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in own_names}

        hidden_modules = take_out_modules()
        outer_arguments = sys.argv
        sys.argv = [str(self.path), *self.arguments]
        sys.path.insert(0, str(folder))
        invalidate_caches()
        try:
            yield
        finally:
            sys.path.remove(str(folder))
            sys.argv = outer_arguments
            take_out_modules()
            sys.modules.update(hidden_modules)

    def run(self, wrappers: Mapping[str, Wrapper]) -> None:
        """Run the script as `__main__`, patching its functions just before its `if __name__` block."""
        statements = ast.parse(self.path.read_bytes(), str(self.path)).body
        main_block = next((index for index, node in enumerate(statements) if _is_main_block(node)), len(statements))
        module = ModuleType("__main__")
        module.__file__ = str(self.path)
        outer_main = sys.modules["__main__"]
        sys.modules["__main__"] = module
        try:
            self._execute(statements[:main_block], module)
            for name, wrapper in wrappers.items():
                setattr(module, name, wrapped(getattr(module, name, None) or getattr(builtins, name), wrapper))
            self._execute(statements[main_block:], module)
        finally:
            sys.modules["__main__"] = outer_main

    def _execute(self, statements: list[ast.stmt], module: ModuleType) -> None:
        code = compile(ast.Module(statements, type_ignores=[]), str(self.path), "exec", dont_inherit=True)
        exec(code, vars(module))


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "'__main__'" in ast.dump(statement.test)


def wrapped(original: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    """Return a replacement for `original` that calls `wrapper(original, *arguments)`. It also works as a method."""

    def replacement(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    return replacement


def recognise_script(file: PathLike, arguments: Sequence[object]) -> Script:
    """Find out which application a script belongs to, and what it does, such as pretraining or generation."""
    path = Path(os.path.abspath(os.path.expanduser(file)))
    if not path.is_file():
        raise GptmapError(f"The script {file} is not a file.")
    if isinstance(arguments, str):
        raise GptmapError("The script's arguments are a list of words, and not one text.")
    words = tuple(map(str, arguments))
    _check_arguments(words)
    application = _application_in(path.parent)
    return Script(path, words, application, _job_of(path, application))


def _check_arguments(words: Sequence[str]) -> None:
    for word in words:
        flag = word.partition("=")[0]
        for full_flag, own in TAKEN_OVER.items():
            if len(flag) > 2 and full_flag.startswith(flag) and flag != "--h":  # argparse takes abbreviations
                raise GptmapError(f"{command('launch')} sets the script's {full_flag} itself. Use {option(own)}.")


def _application_in(folder: Path) -> ExampleApplication:
    config_file = folder / "config" / "config.py"
    code = read_code(config_file) if config_file.is_file() else ""
    for application in APPLICATIONS:
        if re.search(application.sign, code):
            return application
    titles = ", ".join(application.title for application in APPLICATIONS)
    raise GptmapError(
        f"{folder} is not the popxl folder of one of these applications in graphcore/examples: {titles}.\n"
        "The script must be in the folder that has config/config.py."
    )


def _job_of(path: Path, application: ExampleApplication) -> Job:
    """Tell what a script does, such as pretraining, from its file name or else from the modules that it imports."""
    for job in application.jobs:
        if path.name in (*job.scripts, f"{job.builder}.py"):
            return job
    imported = _imported_modules(path)
    fitting = [job for job in application.jobs if imported & {job.builder, *(Path(name).stem for name in job.scripts)}]
    if fitting or len(application.jobs) == 1:
        return (fitting or application.jobs)[0]
    builders = ", ".join(job.builder for job in application.jobs)
    raise GptmapError(f"{path.name} imports none of {builders}, so gptmap cannot tell which graph it builds.")


def _imported_modules(path: Path) -> set[str]:
    code = "\n" + read_code(path)
    lists = re.findall(r"\n(?:from (\w+) import|import ([\w., ]+))", code)
    return {name.partition(" ")[0] for match in lists for names in match for name in names.split(",")}
