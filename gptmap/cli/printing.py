"""Results as plain text. Names come from files, so nothing here goes through markup."""

from __future__ import annotations

import json
import math
import re
import shutil
import sys
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Callable, Iterable, Sequence

from gptmap.cli import heat_map
from gptmap.errors import printable, without_controls
from gptmap.layer_names import fold_layers, in_first_layer
from gptmap.report import columns

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from gptmap import Conversion, Inspection, Launch, Run, Series, Verification
    from gptmap.api.health import VariableHealth
    from gptmap.api.plan import Degree, Plan
    from gptmap.graphs.stages import Float16Peak

KINDS = {"popxl": "PopXL checkpoint", "huggingface": "Hugging Face model"}

PLAN_HEADINGS = ("degree", "padded vocabulary", "vocab_size to set", "weights per IPU", "optimizer state per IPU")
WHERE_TO_PASTE = "Paste the entry under the `release` that the application's file has: a second one would hide it."
WHAT_TO_ADD = "Add training.steps and checkpoint.save. Without them, a script makes one step and saves nothing."
NO_PROMISE = "These are sizes only: whether they fit an IPU's memory is known only to the compiler."

TITLES = {"weight": "weights", "first moment": "first moments", "second moment": "second moments"}
HEALTH_HEADINGS = ("NaN", "inf", "largest", "headroom", "negative", "dead", "drift")
LEGEND = {
    "headroom": "how many times the largest magnitude fits into float16",
    "dead": "second moments that are still zero, so their weights never had a gradient",
    "drift": "how far the padding has moved, at most, from what a conversion writes",
}
AFFIXES = re.compile(r"^(fwd|optim)\.|\.(first|second)_order$")  # which a table's title makes plain
STOPPED_AT_ONCE = "The model stopped at once: its first token was an end token. A chat model may need --chat."
SHORTEST_BAR, LONGEST_BAR = 4, 32
FOLD_ABOVE, MOST_FAULTS = 40, 20


def labelled(label: str, message: str) -> str:
    """Wrapped on a terminal only, so that logs keep a message's lines whole."""
    lines, indent = message.splitlines(), " " * (len(label) + 2)
    if sys.stderr.isatty() and sys.stdout.isatty():
        width = max(40, shutil.get_terminal_size().columns - len(indent))
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        lines = [part for line in lines for part in wrapper.wrap(line)]
    return f"{label}: " + f"\n{indent}".join(lines)


def as_text(result: Any) -> str:
    """Return what the command prints for this result."""
    printers: dict[str, Callable[[Any], str]] = {
        "Conversion": conversion,
        "Difference": heat_map.difference,
        "Inspection": inspection if getattr(result, "values", None) is None else inspection_with_values,
        "Launch": launch,
        "Plan": plan,
        "Run": run,
        "Series": series,
        "Verification": verification,
    }
    return printers[type(result).__name__](result)


def as_json(result: DataclassInstance) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = json.loads(json.dumps(asdict(result), default=str), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2)


def size(count: int) -> str:
    power = min(4, int(math.log10(max(count, 1))) // 3)
    return f"{count / 1000**power:.1f} {'kMGT'[power - 1]}B" if power else f"{count} B"


def conversion(result: Conversion) -> str:
    summary = f"{result.path}\n  {result.description}: {len(result.plan)} tensors, {size(result.bytes)}"
    if result.scripts:
        summary += f"\n  for Graphcore's {' or '.join(result.scripts)}"
    elif result.scripts is not None:
        summary += "\n  None of Graphcore's scripts loads this form. Fill a session from it with gptmap.load_into."
    if result.dry_run:
        rows = (f"{row.source}\n  -> {row.target}\n     {row.dtype} {row.shape}, {row.split}" for row in result.plan)
        return printable("\n".join([*fold_layers(rows), "", f"Would write {summary}"]))
    lines = [f"Wrote {summary}"]
    finished_before = len(result.plan) - sum(share.variables for share in result.shares)
    if finished_before > 0:
        lines.append(f"  resumed: {finished_before} tensors were finished already")
    if len(result.shares) > 1:
        for rank, share in enumerate(result.shares):
            lines.append(f"  rank {rank}: {share.variables} tensors, {size(share.bytes)}")
    return printable("\n".join(lines))


def launch(result: Launch) -> str:
    lines = [f"{result.script.name} of the {result.application} application"]
    if result.dry_run:
        mends = [f"mend {name}: {summary}" for name, summary in result.mends.items()]
        lines += [
            "",
            result.preset,
            *(mends or ["It needs no mend."]),
            "",
            "Every check that needs no Poplar SDK has passed.",
        ]
    lines += [f"  saved {folder}" for folder in result.checkpoints]
    if result.export:
        lines.append(f"  exported {result.export}")
    return printable("\n".join(lines))


def inspection(result: Inspection) -> str:
    is_popxl = result.kind == "popxl"
    rows = {
        "kind": KINDS[result.kind],
        "architecture": result.architecture,
        "layout" if is_popxl else "default layout": result.layout,
        "degree": f"{result.tp} x {result.tp2}" if result.tp2 else result.tp,
        "attention degree": result.attention_tp,
        "data parallelism": result.dp,
        "graph": result.graph,
        "sequence length": result.sequence_length,
        "dtype": result.dtype or "not read",
        "4-bit groups": result.quantize_group and f"{result.quantize_group} along dim {result.quantize_dim}",
        "layers": result.layers,
        "hidden size": result.hidden_size,
        "heads": result.heads or "not recorded",
        "vocabulary": result.vocab_size or "not recorded",
        "parameters": result.parameters and f"{result.parameters:,}",
        "size": result.bytes and size(result.bytes),
        "steps": result.steps,
        "optimizer state": "yes" if result.has_optimizer else "no",
    }
    lines = columns([row for row in rows.items() if row[1] is not None])
    if result.bytes_per_ipu:
        degrees = [(degree, size(count)) for degree, count in result.bytes_per_ipu.items()]
        lines += ["", *columns([("degree", "float16 weights per IPU"), *degrees])]
    return printable("\n".join(lines))


def verification(result: Verification) -> str:
    figures = {
        "logit error": (result.logit_error, ".2g"),
        "top-1 agreement": (result.top1_agreement, ".1%"),
        "loss, source": (result.source_loss, ".4f"),
        "loss, checkpoint": (result.checkpoint_loss, ".4f"),
        "loss, with padding": (result.padded_loss, ".4f"),
        "rounding's logit error": (result.rounding_logit_error, ".2g"),
        "rounding's cost in loss": (result.rounding_loss, "+.4f"),
    }
    rows = [(name, format(value, spec)) for name, (value, spec) in figures.items() if value is not None]
    if result.float16_peaks:
        rows.append(("largest value in float16", _largest(result.float16_peaks)))
    lines = [
        result.description,
        f"{result.tokens} tokens: {result.token_source}",
        "",
        *_layers(result),
        "",
        *([*columns(rows), ""] if rows else []),
        *(labelled("note", note) for note in result.notes),
        *(labelled("fault", failure) for failure in result.failures),
        "PASS" if result.passed else "FAIL",
    ]
    return printable("\n".join(lines))


def _layers(result: Verification) -> list[str]:
    rows = [("layer", f"error (limit {result.tolerance:.0e})", "largest value" if result.float16_peaks else "", "")]
    for number, error in enumerate(result.layer_errors):
        peaks = [peak for peak in result.float16_peaks if peak.layer == number]
        diverges = number == result.first_divergent_layer or not error <= result.tolerance
        rows.append((str(number), f"{error:.1e}", _largest(peaks) if peaks else "", "diverges" if diverges else ""))
    return columns(rows)


def _largest(peaks: Sequence[Float16Peak]) -> str:
    peak = max(peaks, key=lambda peak: peak.value)
    return f"{peak.value:{',.0f' if peak.value >= 100 else '.3g'}} ({peak.place})"


def run(result: Run) -> str:
    rows = [("tokens", f"{result.tokens:,}")]
    if result.loss is not None:
        rows += [("loss", f"{result.loss:.4f}"), ("perplexity", f"{result.perplexity:,.2f}")]
    if result.float16_peaks:
        rows.append(("largest value in float16", _largest(result.float16_peaks)))
    paragraphs = [[result.description], columns(rows)]
    if result.text is not None:
        paragraphs.append([STOPPED_AT_ONCE if result.stopped_at_once else result.text])
    if result.scores:
        lines = [(number, *(f"{score:.4f}" for score in own.values())) for number, own in enumerate(result.scores, 1)]
        paragraphs.append(columns([("line", *result.scores[0]), *lines]))
    if result.overflow:
        paragraphs.append([labelled("fault", result.overflow)])
    return without_controls("\n\n".join("\n".join(lines) for lines in paragraphs))


def series(result: Series) -> str:
    """Return a row for each checkpoint, and then what is wrong with any of them."""
    losses = [entry.loss for entry in result.checkpoints if getattr(entry, "loss", None) is not None]
    rows = [("step", "checkpoint", *(("loss", "", "") if losses else ("health",)))]
    problems = []
    for entry in result.checkpoints:
        name = entry.path.name
        if hasattr(entry, "error"):
            cells = ["not finite" if entry.not_finite else "unreadable"]
            problems.append(labelled(name, entry.error))
        elif hasattr(entry, "faults"):
            cells = ["FAULTY" if entry.faults else "whole" if entry.values is None else "healthy"]
            problems += [labelled(name, fault) for fault in entry.faults[:1]]
        else:
            verdict = "overflows" if entry.overflow else "best" if entry.step == result.best_step else ""
            cells = (
                ["no loss", "", verdict]
                if entry.loss is None
                else [f"{entry.loss:.4f}", _bar(entry.loss, losses), verdict]
            )
            problems += [labelled(name, entry.overflow)] if entry.overflow else []
        rows.append((str(entry.step), name, *cells, "", "")[: len(rows[0])])
    if any(row[2] == "whole" for row in rows):
        problems.append("whole: the names and shapes fit. Add --values to read the weights too.")
    return printable("\n\n".join("\n".join(lines) for lines in (columns(rows), problems) if lines))


def _bar(loss: float, losses: Sequence[float]) -> str:
    """The bars span the range of the losses, so that small differences show."""
    spread = max(losses) - min(losses)
    share = (loss - min(losses)) / spread if spread else 0
    return "█" * round(SHORTEST_BAR + share * (LONGEST_BAR - SHORTEST_BAR))


def plan(result: Plan) -> str:
    obstacles = [line for obstacle in result.obstacles for line in obstacle.splitlines()]
    if result.yaml is not None:
        advice = [WHERE_TO_PASTE, WHAT_TO_ADD] if "\n    training:" in result.yaml else [WHERE_TO_PASTE]
        comments = [f"# {line}" for line in (*advice, *obstacles)]
        return printable("\n".join([*comments, result.yaml.rstrip()]))
    if obstacles:
        verdict = ["The stock graph does not compute this model as it is:", *(f"  {line}" for line in obstacles)]
    else:
        verdict = ["The stock graph computes this model."]
    if result.may_overflow:
        verdict.append("Its activations may pass float16's range, which only a conversion checks.")
    table = columns([PLAN_HEADINGS, *map(_degree_row, result.degrees)])
    return printable("\n".join([f"{result.layout}, {result.dtype}", "", *table, "", *verdict, NO_PROMISE]))


def _degree_row(degree: Degree) -> tuple[str, ...]:
    optimizer_bytes = degree.optimizer_bytes_per_ipu
    return (
        _flags(degree),
        f"{degree.padded_vocab} (+{degree.padding_rows})",
        str(degree.vocab_size),
        size(degree.weight_bytes_per_ipu),
        "it does not train" if optimizer_bytes is None else size(optimizer_bytes),
    )


def _flags(degree: Degree) -> str:
    flags = [f"--tp {degree.tp}"]
    if degree.tp2 > 1:
        flags.append(f"--tp2 {degree.tp2}")
    if degree.attention_tp != degree.tp:
        flags.append(f"--attention-tp {degree.attention_tp}")
    return " ".join(flags)


def inspection_with_values(result: Inspection) -> str:
    tables = [
        _health_table(title, [v for v in result.values or () if v.kind == kind]) for kind, title in TITLES.items()
    ]
    headings = {word for table in tables if table for word in table[0].split()}
    legend = [f"{heading}: {meaning}" for heading, meaning in LEGEND.items() if heading in headings]
    paragraphs = [[inspection(result)], *tables, legend, _health_verdict(result.faults)]
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def _health_verdict(faults: Sequence[str]) -> list[str]:
    if not faults:
        return ["HEALTHY: every value is finite, and the optimizer's state, if there is any, is sound."]
    lines = [f"fault: {fault}" for fault in faults[:MOST_FAULTS]]
    if len(faults) > MOST_FAULTS:
        lines.append(f"and {len(faults) - MOST_FAULTS} more, which --json lists")
    return [*lines, "FAULTY"]


def _health_table(title: str, variables: Sequence[VariableHealth]) -> list[str]:
    """In a long table, all layers' copies of a variable share one row."""
    if not variables:
        return []
    groups: dict[str, list[VariableHealth]] = {}
    for variable in variables:
        key = in_first_layer(variable.name) if len(variables) > FOLD_ABOVE else variable.name
        groups.setdefault(key, []).append(variable)
    rows = [(title, *HEALTH_HEADINGS), *map(_health_row, groups.values())]
    filled_columns = [column for column in zip(*rows) if any(column[1:])]
    return columns(list(zip(*filled_columns)))


def _health_row(group: Sequence[VariableHealth]) -> tuple[str, ...]:
    """Counts are added up, and of the other figures the worst is shown."""
    return (
        fold_layers(AFFIXES.sub("", variable.name) for variable in group)[0],
        _cell("{:,}", sum, (variable.nans for variable in group)),
        _cell("{:,}", sum, (variable.infinities for variable in group)),
        _cell("{:.3g}", max, (variable.largest for variable in group)),
        _cell("{:,.7g}x", _least_rounded, (variable.headroom for variable in group)),
        _cell("{:,}", sum, (variable.negative for variable in group)),
        _cell("{:,}", sum, (variable.dead for variable in group)),
        _cell("{:.2g}", max, (variable.padding_drift for variable in group)),
    )


def _least_rounded(figures: list[float]) -> float:
    return float(f"{min(figures):.3g}")


def _cell(form: str, combine: Callable[[list[float]], float], figures: Iterable[float | None]) -> str:
    known = [figure for figure in figures if figure is not None]
    return form.format(combine(known)) if known else ""
