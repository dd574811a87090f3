"""Patching an application's modules for the duration of a launch."""

from __future__ import annotations

import inspect
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Iterator, Sequence
from unittest import mock

import numpy as np

from gptmap.api.drop_in import ModelStandIn, map_hf_model, map_variables
from gptmap.errors import GptmapError, option, os_errors
from gptmap.launcher.application import UnknownCodeError, Wrapper
from gptmap.launcher.mends import SESSION
from gptmap.launcher.preflight import Preflight
from gptmap.launcher.script import Script, wrapped
from gptmap.launcher.sessions import Sessions

PARSER = "utils.simple_parsing_tools:parse_args_with_presets"
TOKENIZER_CLASSES = ("AutoTokenizer", "GPT2Tokenizer")  # from which the scripts download theirs
SETUP_OPTIONS = ("--log_level", "--wandb")  # which the applications add to those of their config


class Refusal(BaseException):
    """Wraps a GptmapError so that the script's own `except Exception` neither swallows it nor prints a traceback."""


class Hooks:
    """Runs a script with patches that give it the preset, the tokenizer, the mends and the model's weights."""

    def __init__(self, preflight: Preflight, sessions: Sessions, preset_file: Path, preset_name: str) -> None:
        self._preflight = preflight
        self._sessions = sessions
        self._preset = preset_file, "release", preset_name
        self._stand_in = ModelStandIn(sessions.fill_for_script)
        self._installed = ExitStack()
        self._is_checking = False

    def run_script(self) -> None:
        script = self._preflight.script
        with self._installed:
            self._install(script)
            try:
                script.run(self._preflight.changes.script_wrappers)
            except Refusal as refusal:
                raise refusal.args[0] from None
            except SystemExit as ending:
                if ending.code or not self._sessions.has_any:
                    raise

    def _install(self, script: Script) -> None:
        """Apply all the patches, before the script imports the functions that they replace."""
        application = script.application
        changes = self._preflight.changes
        for method, wrapper in self._sessions.wrappers().items():
            self._wrap(f"{SESSION}.{method}", wrapper)
        self._wrap(PARSER, self._parse)
        self._wrap(f"utils.setup:{application.setup}", self._set_up)
        for name in TOKENIZER_CLASSES:
            self._wrap(f"transformers:{name}.from_pretrained", self._load_tokenizer)
        model_class = application.model_type.hf_class(application.model_type.table.layouts[0])
        self._wrap(f"transformers:{model_class}.from_pretrained", lambda *arguments, **options: self._stand_in)
        self._replace_mappings(application.mapping)
        self._wrap(f"{script.job.builder}:{script.job.builder}", self._build)
        for change in changes.on_start:
            change()
        for target, wrapper in changes.wrappers:
            self._wrap(target, wrapper)

    def _wrap(self, target: str, wrapper: Wrapper) -> None:
        def refusing(*arguments: Any, **options: Any) -> Any:
            try:
                return wrapper(*arguments, **options)
            except GptmapError as error:
                raise Refusal(error) from error

        module, _, path = target.partition(":")
        owner_path, _, name = path.rpartition(".")
        owner = _find(f"{module}:{owner_path}")
        self._installed.enter_context(mock.patch.object(owner, name, wrapped(_find(target), refusing)))

    def _replace_mappings(self, owner: str) -> None:
        """Replace the application's `hf_mapping` functions, which convert Hugging Face weights, with gptmap's own."""
        holder = _find(owner)
        drop_in = map_hf_model if isinstance(holder, ModuleType) else map_variables
        for name in [name for name in vars(holder) if name.startswith("hf_mapping")]:
            self._installed.enter_context(mock.patch.object(holder, name, drop_in))

    def _parse(self, parse: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Parse the script's arguments with the launcher's preset in place of the application's YAML file."""
        call = inspect.signature(parse).bind(*arguments, **options)
        call.arguments.update(zip(("config_file", "presets_key", "default"), self._preset))
        config, parsed = parse(*call.args, **call.kwargs)
        self._check(config)
        return config, parsed

    def _build(self, build: Callable[..., Any], config: Any, *arguments: Any, **options: Any) -> Any:
        self._check(config)  # the script may have changed its config, or made its own
        if self._preflight.mapped:
            self._preflight.mapped.fill()
        return build(config, *arguments, **options)

    def _check(self, config: Any) -> None:
        self._is_checking = True
        try:
            with os_errors():
                self._preflight.check(config)
        finally:
            self._is_checking = False

    def _set_up(self, set_up: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call the application's function that builds its config, but keep it from downloading anything.

        The script gets gptmap's tokenizer and a placeholder for the model instead.
        """
        signature = inspect.signature(set_up)
        call = signature.bind(*arguments, **options)
        downloads = [name for name in ("hf_model_setup", "hf_tokenizer_setup") if name in signature.parameters]
        call.arguments.update(dict.fromkeys(downloads, False))
        config, parsed, *_ = set_up(*call.args, **call.kwargs)
        # A script that maps a folder may insist that it has no model as well.
        model = None if self._preflight.mapped else self._stand_in
        tokenizer = [self._preflight.tokenizer()] if "hf_tokenizer_setup" in downloads else []
        return config, parsed, model, *tokenizer

    def _load_tokenizer(self, load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # The checks load the model's tokenizer through this very function.
        return load(*arguments, **options) if self._is_checking else self._preflight.tokenizer()

    def parse_without_sdk(self) -> None:
        """Parse the script's arguments into its config, and check that against the model, without the Poplar SDK."""
        script = self._preflight.script
        with _popxl_dtypes():
            parse = _find(PARSER)
            config_class = _find(f"config:{script.application.config_class}")
            config, _ = parse(
                config_class, *self._preset, lambda parser: _add_options(parser, script), list(script.arguments)
            )
        self._check(config)


def _add_options(parser: ArgumentParser, script: Script) -> None:
    """Add the options that every published script accepts, such as `--log_level`, to an argument parser."""
    for flag in SETUP_OPTIONS:
        parser.add_argument(flag)
    if not script.is_published:  # its own options are unknown

        def parse_known(words: Sequence[str]) -> Namespace:
            return parser.parse_known_args(words)[0]

        parser.allow_abbrev = False
        parser.parse_args = parse_known  # type: ignore[method-assign, assignment]


@contextmanager
def _popxl_dtypes() -> Iterator[None]:
    """Provide a fake popxl module with only its dtypes if the real one is absent, so that a config can be parsed."""
    if "popxl" in sys.modules or find_spec("popxl"):
        yield
        return
    popxl = ModuleType("popxl")
    vars(popxl).update(float16=np.float16, float32=np.float32, dtype=type)
    sys.modules["popxl"] = popxl
    try:
        yield
    finally:
        del sys.modules["popxl"]


def _find(target: str) -> Any:
    """Import and return the object named by a text such as `package.module` or `package.module:Class.method`."""
    module_name, _, path = target.partition(":")
    module = _require(module_name, "Use the application's own environment: Python 3.8, with its requirements.txt.")
    try:
        return attrgetter(path)(module) if path else module
    except AttributeError as error:
        raise UnknownCodeError(f"{module_name}, which has no {path},") from error


def require_sdk() -> None:
    _require("popxl_addons", f"Enable the Poplar SDK, or check without it with {option('dry_run', True)}.")


def _require(module: str, advice: str) -> ModuleType:
    try:
        return import_module(module)
    except (ImportError, ValueError) as error:  # Python 3.11 refuses the applications' dataclasses with a ValueError
        raise GptmapError(f"The script needs {module}, which cannot be imported: {error}.\n{advice}") from error
