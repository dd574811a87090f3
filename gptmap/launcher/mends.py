"""The mends that several applications need. The first line of each docstring is printed when the mend is applied."""

from __future__ import annotations

import os
from typing import Any, Callable, Mapping, Sequence

from gptmap.ipu.sharding import MOMENTS, OPTIM, STEP
from gptmap.launcher.application import APPLICATION_EPSILON, Changes, Wrapper

SESSION = "popxl_addons:TaskSession"
PIPELINE_FILE = "api/pipeline.py"
# Stands in checkpoint.load for "the launched model". It must exist, since a script may glob it.
NOTHING_TO_LOAD = os.devnull


def overriding(**overrides: object) -> Wrapper:
    """Return a wrapper that calls a function with these keyword arguments, whatever its caller has passed for them."""

    def call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return function(*arguments, **{**options, **overrides})

    return call


def optimizer_state(changes: Changes) -> bool:
    """Add Adam's variables to the session's state. Otherwise no checkpoint would contain them."""
    has_fault = changes.has_fault(
        f"{changes.job.builder}.py", faulty=r"TaskSession\(.*fwd_vars", mended=r"NamedTensors\(fwd=[^()]*optim="
    )
    changes.lists_optimizer = True
    if has_fault:
        changes.wrap(f"{SESSION}.__init__", _make_session_with_optimizer)
    return has_fault


def _make_session_with_optimizer(
    make: Callable[..., None], session: Any, inputs: Any, outputs: Any, state: Any, *others: Any, **options: Any
) -> None:
    in_graph = {variable.name: variable for variable in ir_of(others, options).main_graph.variables}
    weights = state.to_dict()
    optimizer = {}
    for name, weight in weights.items():
        for part in (*MOMENTS, STEP):
            name_in_graph = weight.name.replace(".fwd.", ".optim.") + part
            if name_in_graph in in_graph:
                optimizer[name + part] = in_graph[name_in_graph]
    if optimizer and not any(name.startswith(OPTIM) for name in weights):
        state = type(state)(fwd=state, optim=type(state).from_dict(optimizer))
    make(session, inputs, outputs, state, *others, **options)


def ir_of(others: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Return the `ir` argument of a call to Graphcore's session class, whether it was passed by name or by position."""
    return options["ir"] if "ir" in options else others[1]


def adam_epsilon(changes: Changes) -> bool:
    """Make a continued run keep its own Adam epsilon, in place of the application's fixed 1e-6."""
    if changes.wanted_epsilon == APPLICATION_EPSILON:
        return False

    changes.epsilon = changes.wanted_epsilon
    changes.wrap("popxl_addons.optimizers.adam:AdamOptimizerStep.create_graph", overriding(eps=changes.epsilon))
    return True


def no_comparison(changes: Changes) -> bool:
    """Stop the script from also running a Hugging Face model for comparison, which would double the memory."""
    if not changes.script_has(r"def run_inference_hf\("):
        return False
    changes.script_wrappers["run_inference_hf"] = lambda *arguments, **options: None
    return True


def optional_load(changes: Changes) -> bool:
    """Let a validation script run without a checkpoint to load, so that it evaluates the launched model."""
    if not changes.script_has(
        r"assert config\.checkpoint\.load is not None|if config\.checkpoint\.load is None:\nraise"
    ):
        return False

    def fill_in(config: Any) -> None:
        config.checkpoint.load = config.checkpoint.load or NOTHING_TO_LOAD

    changes.on_config.append(fill_in)
    return True


def end_of_input(changes: Changes) -> bool:
    """End quietly after the last prompt, where the script would crash with an EOFError."""
    if not changes.script_has(r"=input\(") or changes.script_has("EOFError"):
        return False

    def read_line(read: Callable[..., str], *prompt: object) -> str:
        try:
            return read(*prompt)
        except EOFError:
            raise SystemExit(0) from None

    changes.script_wrappers["input"] = read_line
    return True


def set_prompt_format(changes: Changes, pipeline: str, field: str) -> None:
    """Make the user's prompt format the default of a pipeline class, whose template calls the prompt `field`."""
    changes.expect(PIPELINE_FILE, r"def __init__\(.*prompt_format:")

    def make_pipeline(make: Callable[..., None], *arguments: Any, **options: Any) -> None:
        make(*arguments, **{"prompt_format": _as_template(changes.prompt_format, field), **options})

    changes.wrap(f"{pipeline}.__init__", make_pipeline)


def _as_template(prompt_format: str, field: str) -> str:
    """Turn a prompt format into a template for `str.format`, with `{prompt}` renamed to `field`."""
    escaped = prompt_format.replace("{", "{{").replace("}", "}}")
    return escaped.replace("{{prompt}}", f"{{{field}}}")
