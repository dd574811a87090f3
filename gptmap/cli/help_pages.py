"""The layout of the help pages, which start with examples and list options and commands in groups."""

from __future__ import annotations

from enum import Enum
from typing import Any, Mapping, Sequence

import click

from gptmap.cli.process import show_json_error

PATH = click.Path(readable=False)  # for the shell's completion; it checks nothing, since a Hub id may stand there


class Section(Enum):
    """The headings under which a command's help lists its options, in their order."""

    ARGUMENTS = "Arguments"
    TASK = "The task"
    MODEL = "The model"
    SHARDING = "The sharding"
    APPLICATION = "The application"
    OPTIMIZER = "The optimizer's settings"
    OUTPUT = "The output"
    UNRECORDED = "A checkpoint without gptmap.json"
    RARE = "Rarely needed"


class GroupedOption(click.Option):
    def __init__(self, section: Section, flag: str, **settings: Any) -> None:
        super().__init__([flag], **settings)
        self.section = section


class DescribedArgument(click.Argument):
    section = Section.ARGUMENTS

    def __init__(self, name: str, help: str, **settings: Any) -> None:
        super().__init__([name], **{"metavar": name.upper(), "type": PATH, **settings})
        self.help = help

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        return str(self.metavar), str(self.help)


def layout_names() -> list[str]:
    from gptmap.architectures import MODEL_TYPES  # only now, since the help should not wait for numpy

    return list(dict.fromkeys(layout.name for entry in MODEL_TYPES for layout in entry.table.layouts))


def _write_sections(formatter: click.HelpFormatter, sections: Mapping[str, Sequence[tuple[str, str]]]) -> None:
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows)


class CommandWithExamples(click.Command):
    def __init__(self, name: str, heading: str, examples: Sequence[str], **settings: Any) -> None:
        """Create a command that the main help lists under `heading`, and whose own help starts with examples."""
        super().__init__(name, **settings)
        self.heading = heading
        self.examples = examples

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        wants_json = "--json" in args and any(parameter.name == "json" for parameter in self.params)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if wants_json:
                show_json_error(error.format_message())
            raise

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for example in self.examples:
                formatter.write(f"  gptmap {self.name} {example}\n")
        super().format_help_text(ctx, formatter)

    def format_arguments(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Do nothing. Only some releases of click call this, so `format_options` prints the arguments instead."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {section.value: [] for section in Section}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                sections[getattr(parameter, "section", Section.OUTPUT).value].append(row)
        last_sections = {section.value: sections.pop(section.value) for section in (Section.UNRECORDED, Section.RARE)}
        _write_sections(formatter, sections)
        if any(parameter.name == "layout" for parameter in self.params):
            _write_layouts(formatter)
        _write_sections(formatter, last_sections)


def _write_layouts(formatter: click.HelpFormatter) -> None:
    by_application: dict[str, list[str]] = {}
    for name in layout_names():
        by_application.setdefault(name.partition("-")[0], []).append(name)
    with formatter.section("Layouts"):
        for names in by_application.values():
            formatter.write(f"  {', '.join(names)}\n")


class GroupedCommands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            assert isinstance(command, CommandWithExamples)
            sections.setdefault(command.heading, []).append((name, command.get_short_help_str(limit=80)))
        _write_sections(formatter, sections)
