"""The BLOOM application, which is bloom in graphcore/examples."""

from __future__ import annotations

from typing import Any, Callable

from gptmap.architectures.bloom.mapping import MODEL_TYPE
from gptmap.launcher.application import Changes, ExampleApplication, Job, UnknownCodeError
from gptmap.launcher.mends import end_of_input


def prompt_format(changes: Changes) -> bool:
    """Apply the user's prompt format to each prompt. BLOOM's script has no option for that."""
    if changes.prompt_format == "{prompt}":
        return False
    if not changes.script_has(r"def tokenize_initial\(prompt"):
        raise UnknownCodeError(changes.script)

    def tokenize(original: Callable[..., Any], prompt: str, *others: Any) -> Any:
        return original(changes.prompt_format.replace("{prompt}", prompt), *others)

    changes.script_wrappers["tokenize_initial"] = tokenize
    return True


APPLICATION = ExampleApplication(
    "BLOOM",
    MODEL_TYPE,
    config_class="BloomConfig",
    sign=r"class BloomConfig\(",
    setup="bloom_config_setup",
    jobs=(
        Job(
            ("run_inference.py",),
            builder="inference",
            yaml="inference.yml",
            layout="bloom-lm",
            mends=(prompt_format, end_of_input),
            generates=True,
            reads_prompts=True,
        ),
    ),
    mapping="modelling.bloom_lm:BloomLMHeadModelTP2D",
    memmap_setting="execution.memmap_dir",
)
