"""The T5 application, which is t5 in graphcore/examples."""

from __future__ import annotations

from typing import Any

from gptmap.architectures.t5.mapping import MODEL_TYPE
from gptmap.launcher.application import Changes, ExampleApplication, Job
from gptmap.launcher.mends import SESSION, adam_epsilon, optional_load, overriding


def fetch_on_exit(changes: Changes) -> bool:
    """Fetch the trained weights before the session releases the IPUs.

    Otherwise they are lost, unless the script saved.
    """
    has_fault = changes.has_fault(
        "finetuning.py",
        faulty=r"TaskSession\(.*weights_to_host_on_exit=False",
        mended=r"TaskSession\((?!.*weights_to_host_on_exit=(?!True))",
    )
    if has_fault:
        changes.wrap(f"{SESSION}.__init__", overriding(weights_to_host_on_exit=True))
    return has_fault


def padded_length(changes: Changes) -> bool:
    """Make the tokenizer pad to the session's sequence length, and not to its own maximum of 512 tokens."""
    changes.on_tokenizer.append(_pad_to_session)
    return True


def _pad_to_session(tokenizer: Any, config: Any) -> None:
    tokenizer.model_max_length = config.model.sequence_length


APPLICATION = ExampleApplication(
    "T5",
    MODEL_TYPE,
    config_class="T5Config",
    sign=r"class T5Config\(",
    setup="t5_config_setup",
    jobs=(
        Job(
            ("run_finetuning.py",),
            builder="finetuning",
            yaml="finetuning.yml",
            layout="t5-lm",
            mends=(fetch_on_exit, padded_length, adam_epsilon),
            trains=True,
        ),
        Job(
            ("run_validation.py",),
            builder="inference",
            yaml="inference.yml",
            layout="t5-lm",
            mends=(optional_load, padded_length),
            generates=True,
            globs_load=True,
        ),
    ),
)
