"""The pages of docs/reference, made from the code. Run this file to rewrite them."""

import ast
import dataclasses
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

import gptmap
from gptmap.architectures import APPLICATIONS, MODEL_TYPES
from gptmap.cli import app
from gptmap.model.dims import Axis
from gptmap.model.table import Role

FAMILIES = [application.name for application in APPLICATIONS]
FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
NOTICE = "<!-- Made by scripts/reference_pages.py. Change the code, and run that. -->"
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.MULTILINE)
LETTERS = {
    **{"hidden": "h", "inner": "f", "vocab": "V", "positions": "P", "classes": "classes", "heads": "H", None: "1"},
    **{"key-value features": "K", "attention features": "I", "position buckets": "B", "sequence_length": "L"},
}


def table(headings, rows):
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in [headings, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(headings), *lines[1:]])


def one_line(text):
    return " ".join(text.split())


def commands():
    parts = ["# Commands", NOTICE, one_line(app.help)]
    for name, command in app.commands.items():
        arguments = [entry.metavar for entry in command.params if not entry.opts[0].startswith("-")]
        rows = []
        for entry in command.params:
            flag = entry.opts[0] if entry.opts[0].startswith("-") else ""
            rows.append([f"`{one_line(flag + ' ' + (entry.metavar or ''))}`", entry.help])
        usage = f"`gptmap {name} {' '.join(arguments)}`"
        parts += [f"## {name}", f"{usage}. {one_line(command.help)}", table(["Argument or option", "Meaning"], rows)]
    return [*parts, *json_keys()]


def json_keys():
    printed = {
        "`to-ipu`, `to-hf`, `reshard`, `init`, `widen`, `rescale`": gptmap.Conversion,
        "`plan`": gptmap.Plan,
        "`verify`": gptmap.Verification,
        "`run`": gptmap.Run,
        "`inspect`": gptmap.Inspection,
        "`diff`": gptmap.Difference,
        "`run --text` and `inspect`, for a folder of checkpoints": gptmap.Series,
    }
    rows = []
    for commands, result in printed.items():
        keys = ", ".join(f"`{field.name}`" for field in dataclasses.fields(result))
        rows.append([commands, keys, f"[{result.__name__}](python.md#{result.__name__.lower()})"])
    rows.append(["Any command that refuses", "`error`", "The message"])
    introduction = (
        "With `--json`, a command prints one object to standard output, and its warnings to standard error. The keys "
        "are the attributes of the Python function's result. NaN and infinity become `null`. Each entry of "
        "`checkpoints` is what the command gives for one checkpoint, with its `step`, or it has an `error`."
    )
    return ["## JSON", introduction, table(["Command", "Keys", "Their meanings"], rows)]


def described(heading, value):
    """The docstring, with its sections as tables and its example as code."""
    text, _, example = inspect.cleandoc(value.__doc__).partition("\n>>> ")
    parts = [heading, *map(one_line, SECTION.split(text)[0].strip().split("\n\n"))]
    defaults = {}
    if inspect.isroutine(value) or value is gptmap.HostSession:
        defaults = {name: entry.default for name, entry in inspect.signature(value).parameters.items()}
    for title, body in SECTION.findall(text):
        if title == "Returns":
            parts.append(f"It returns: {one_line(body)}")
            continue
        entries = (entry.partition(": ") for entry in re.split(r"\n(?=\S)", textwrap.dedent(body).strip()))
        rows = []
        for name, _, meaning in entries:
            default = defaults.get(name, inspect.Parameter.empty) if title == "Args" else inspect.Parameter.empty
            rows.append(
                [f"`{name}`" if default is inspect.Parameter.empty else f"`{name}={default!r}`", one_line(meaning)]
            )
        parts.append(
            table([{"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}[title], "Meaning"], rows)
        )
    return [*parts, f"```pycon\n>>> {example}\n```"] if example else parts


def result_parts():
    """The types that results hold, which are not imported by name."""
    from gptmap.results.difference import TensorChange
    from gptmap.results.inspection import VariableHealth
    from gptmap.results.plan import Degree
    from gptmap.results.series import FailedCheckpoint

    return {
        "Plan": [Degree],
        "Difference": [TensorChange],
        "Inspection": [VariableHealth],
        "Series": [FailedCheckpoint],
    }


def python_api():
    parts = ["# Python API", NOTICE, "Arguments with a default are given by keyword."]
    seen = {}
    for module in map(import_module, ["gptmap", *(f"gptmap.{name}" for name in (*FAMILIES, "presets", "training"))]):
        parts += [f"## {module.__name__}", one_line(ast.get_docstring(ast.parse(inspect.getsource(module))))]
        values = {name: getattr(module, name) for name in module.__all__}
        same = [f"`{name}` is `{seen[value]}`" for name, value in values.items() if callable(value) and value in seen]
        parts += [f"{'; '.join(same)}."] if same else []
        for name, value in sorted(values.items(), key=lambda item: inspect.isclass(item[1])):
            if not callable(value) or value in seen:
                continue
            seen[value] = f"{module.__name__}.{name}"
            parts += described("### " + ", ".join(other for other in values if values[other] is value), value)
            for member in vars(value) if inspect.isclass(value) else ():
                attribute = getattr(value, member, None)
                if not member.startswith("_") and (inspect.isroutine(attribute) or isinstance(attribute, property)):
                    parts += described(f"#### {name}.{member}", attribute)
            for part in result_parts().get(name, ()):
                parts += described(f"#### {part.__name__}", part)
    return parts


def host_shape(dims, layout, pieces=1):
    letters = {Axis.TP: "t", Axis.ATTENTION: "a", Axis.TP2: "u" if layout.two_dimensional else "", None: ""}
    lengths = []
    for dim in dims:
        size = f"{dim.block_count if dim.blocks else ''}{LETTERS[dim.size]}"
        divisor = (str(pieces) if pieces > 1 and dim is dims[-1] else "") + letters[dim.axis]
        part = f"{size}/{divisor}" if divisor else size
        lengths.append({0: part, 1: f"⌈{part}⌉", 16: f"S({size})"}[dim.align])
    shards = "".join(sorted(letters[dim.axis] for dim in dims))
    return "(" + ", ".join(filter(None, [shards, *lengths])) + ")"


def variable_rows(model_type, layout):
    for weight in model_type.table.weights(layout, 1):
        form = weight.param.form
        pieces = weight.param.pieces
        how = [word for word in ("transposed",) if form.transposed]
        how += ["interleaved by head"] if "Interleaved" in type(form).__name__ else []
        source = ", ".join([*(f"`{name}`" for name in weight.hf), *how]) or "none"
        source = "none: zeros" if weight.role is Role.UNUSED else source
        if not weight.param.first_layer_only:
            source = re.sub(r"`([a-z.]+)\.0\.", r"`\1.N.", source)
        for piece in pieces:
            yield [weight.variable + piece, host_shape(weight.dims, layout, len(pieces)), source]
        yield from ([name, "(t), int32", "none: each shard's first row"] for name in weight.offsets)
    for name, constant in model_type.table.constants(layout, 1).items():
        yield [name, host_shape(constant.dims, layout), "none: computed"]


def variables():
    parts = [
        "# Variables",
        NOTICE,
        "The degrees are t (`--tp`), u (`--tp2`) and a (`--attention-tp`). A leading axis of length 1 is absent. "
        "h is the hidden size, f the feed-forward size, V the vocabulary, P the positions and H the heads. K and I are "
        "the features of all key-value heads and of all heads, B is the position buckets, and L the sequence length. "
        "S(n) is n/t, rounded up to a multiple of 16. Hugging Face's names are given without the family's prefix. "
        "With optimizer state, every layout's names start with `fwd.`.",
    ]
    for model_type in MODEL_TYPES:
        first = model_type.table.layouts[0]
        body = [[name[len(first.body_prefix) :], *rest] for name, *rest in variable_rows(model_type, first)]
        for name in dict.fromkeys(layout.name for layout in model_type.table.layouts):
            layout = model_type.layout_named(name)
            rows = list(variable_rows(model_type, layout))
            note = f"It holds a `{model_type.hf_class(layout)}`."
            if layout is not first and layout.two_dimensional == first.two_dimensional:
                rows = [row for row in rows if [row[0][len(layout.body_prefix) :], *row[1:]] not in body]
                prefix = f"under `{layout.body_prefix}`" if layout.body_prefix else "without a prefix"
                note += f" It has the embeddings and layers of `{first.name}`, {prefix}, and these variables."
            note += " Each name has `fwd.` before it." if layout.fwd else ""
            rows = [[f"`{row[0].replace('.0.', '.N.')}`", *row[1:]] for row in rows]
            parts += [f"## {name}", note, table(["Variable", "Shape on the host", "From Hugging Face"], rows)]
    return parts


def pages():
    contents = {"commands.md": commands(), "python.md": python_api(), "variables.md": variables()}
    return {FOLDER / name: "\n\n".join(parts) + "\n" for name, parts in contents.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
