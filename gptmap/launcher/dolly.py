"""The Dolly application, which is dolly in graphcore/examples. It runs GPT-NeoX models."""

from __future__ import annotations

from typing import Any, Callable

from gptmap.architectures.gptneox.mapping import MODEL_TYPE
from gptmap.errors import GptmapError
from gptmap.launcher.application import Changes, ExampleApplication, Job
from gptmap.launcher.mends import PIPELINE_FILE, end_of_input, overriding, set_prompt_format

PIPELINE = "api.pipeline:DollyPipeline"
DOLLYS_END = "### End"


def plain_prompts(changes: Changes) -> bool:
    """Stop the script from wrapping each prompt in Dolly's instructions. Use the user's prompt format instead."""
    set_prompt_format(changes, PIPELINE, "instruction")
    return True


def end_token(changes: Changes) -> bool:
    """Let Dolly's script work with a tokenizer that lacks the token "### End", by using its usual end token."""
    changes.expect(PIPELINE_FILE, r"def __init__\(.*end_key:")
    changes.wrap(f"{PIPELINE}.__init__", _make_pipeline_that_ends)
    return True


def _make_pipeline_that_ends(make: Callable[..., None], *arguments: Any, **options: Any) -> None:
    tokenizer = options.get("tokenizer")
    if tokenizer is not None and "end_key" not in options:
        ends = [text for text in (DOLLYS_END, tokenizer.eos_token) if text and len(tokenizer.encode(text)) == 1]
        if not ends:
            raise GptmapError("Dolly's pipeline needs an end token that encodes to one id, and the tokenizer has none.")
        options["end_key"] = ends[0]
    make(*arguments, **options)


def sequence_length(changes: Changes) -> bool:
    """Keep the preset's sequence length, which the script would replace with 512."""
    if not changes.script_has(r"\nrun_inference_popxl\(.*sequence_length=512"):
        return False

    changes.script_wrappers["run_inference_popxl"] = overriding(sequence_length=None)
    return True


APPLICATION = ExampleApplication(
    "Dolly",
    MODEL_TYPE,
    config_class="DollyConfig",
    sign=r"class DollyConfig\(",
    setup="dolly_config_setup",
    jobs=(
        Job(
            ("run-inference.py",),
            builder="inference",
            yaml="inference.yml",
            layout="gptneox-lm",
            mends=(plain_prompts, end_token, sequence_length, end_of_input),
            generates=True,
            reads_prompts=True,
        ),
    ),
)
