"""Help that starts with examples, and has its options and its commands in groups."""

from typing import Any, Dict, List, Mapping, Sequence, Tuple

from typer.core import TyperCommand, TyperGroup

from gptmap.cli.options import layout_names

COMMAND_GROUPS = {
    "Converting": ("plan", "to-ipu", "to-hf", "reshard"),
    "Checking": ("verify", "run", "inspect", "diff"),
    "Making and changing models": ("init", "widen", "rescale", "finetune"),
}
OPTION_GROUPS = {
    "The model": "config revision prefix ignore adapter tokenizer optimizer drop_optimizer seed classes labels",
    "The cut": "tp tp2 attention_tp dp layout dtype pad_rows quantize_group quantize_dim requantize",
    "The application": "app_config preset sequence_length graph memmap training allow_config_mismatch allow_overflow",
    "A checkpoint without gptmap.json": "from_preset from_tp from_tp2 from_graph salvage",
    "The optimizer's settings": "like lr betas eps weight_decay",
    "The output": "format yaml name json overwrite dry_run resume no_sync jobs mpi",
}
EXAMPLES = {
    "plan": ("MODEL", "MODEL --tp 4 --yaml"),
    "to-ipu": ("MODEL checkpoint --tp 4", "MODEL checkpoint --app-config config/inference.yml --preset NAME"),
    "to-hf": ("checkpoint model", "saved-by-a-session model --config checkpoint"),
    "reshard": ("checkpoint for-eight-ipus --tp 8",),
    "verify": ("checkpoint MODEL",),
    "run": ('checkpoint --prompt "Once upon a time"', "checkpoint --text held-out.txt"),
    "inspect": ("checkpoint", "checkpoint --values"),
    "diff": ("MODEL checkpoint",),
    "init": ("config.json checkpoint --tp 4",),
    "widen": ("MODEL wider --tp 8",),
    "rescale": ("MODEL rescaled",),
    "finetune": ("recipe.yaml optimizer.lr=1e-4",),
}


def _write_groups(formatter: Any, groups: Mapping[str, Sequence[Tuple[str, str]]]) -> None:
    for title, rows in groups.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows)


class CommandHelp(TyperCommand):
    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for example in EXAMPLES[str(self.name)]:
                formatter.write(f"  gptmap {self.name} {example}\n")
        super().format_help_text(ctx, formatter)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        title_of = {name: title for title, names in OPTION_GROUPS.items() for name in names.split()}
        groups: Dict[str, List[Tuple[str, str]]] = {title: [] for title in ("Arguments", "Options", *OPTION_GROUPS)}
        for parameter in self.get_params(ctx):
            own = "The output" if parameter.name == "help" else title_of.get(str(parameter.name), "Options")
            row = parameter.get_help_record(ctx)
            if row:
                groups["Arguments" if parameter.param_type_name == "argument" else own].append(row)
        _write_groups(formatter, groups)
        if any(parameter.name == "layout" for parameter in self.params):
            _write_layouts(formatter)


def _write_layouts(formatter: Any) -> None:
    by_application: Dict[str, List[str]] = {}
    for name in layout_names():
        by_application.setdefault(name.partition("-")[0], []).append(name)
    with formatter.section("Layouts"):
        for names in by_application.values():
            formatter.write(f"  {', '.join(names)}\n")


class MainHelp(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        def rows(names: Sequence[str]) -> List[Tuple[str, str]]:
            return [(name, self.commands[name].get_short_help_str(limit=80)) for name in names]

        _write_groups(formatter, {title: rows(names) for title, names in COMMAND_GROUPS.items()})
