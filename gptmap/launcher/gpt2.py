"""The GPT-2 application, which is gpt3_2.7B in graphcore/examples."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any, Callable

from gptmap.architectures.gpt2.mapping import MODEL_TYPE
from gptmap.launcher.application import Changes, ExampleApplication, Job
from gptmap.launcher.mends import adam_epsilon, no_comparison, optimizer_state, optional_load

MNLI_LABELS = ("entailment", "neutral", "contradiction")


def hidden_pretraining(changes: Changes) -> bool:
    """Fix a name clash: the script defines `pretraining`, which hides the imported function that builds the session."""
    if not (
        changes.script_has("from pretraining import pretraining\n")
        and changes.script_has(r"def pretraining\(config[^,)]*,")
    ):
        return False

    def build_or_train(train: Callable[..., Any], config: Any, *others: Any, **options: Any) -> Any:
        if others or options:
            return train(config, *others, **options)
        return import_module("pretraining").pretraining(config)

    changes.script_wrappers["pretraining"] = build_or_train
    return True


def save_before_validation(changes: Changes) -> bool:
    """Save the model as soon as training ends. The published script waits until validation has finished."""
    if not changes.script_has(r"train_session=training\(") or changes.script_has(
        r"\n(train_)?session\.save_checkpoint\("
    ):
        return False

    def train_and_save(train: Callable[..., Any], config: Any, *others: Any, **options: Any) -> Any:
        session = train(config, *others, **options)
        if config.checkpoint.save:
            folder = os.path.normpath(config.checkpoint.save)
            session.save_checkpoint(f"{folder}_train_step_{session.session_state['steps']}")
        return session

    changes.script_wrappers["training"] = train_and_save
    return True


def single_cls(changes: Changes) -> bool:
    """Keep the tokenizer from appending CLS to each text, because the script appends one itself."""
    changes.on_tokenizer.append(_drop_template)
    return changes.model.has_new_tokens


def _drop_template(tokenizer: Any, config: Any) -> None:
    from tokenizers.processors import ByteLevel

    if tokenizer.cls_token_id in tokenizer("")["input_ids"]:
        tokenizer.backend_tokenizer.post_processor = ByteLevel()


APPLICATION = ExampleApplication(
    "GPT-2",
    MODEL_TYPE,
    config_class="GPTConfig",
    sign=r"(?s)\A(?!.*tensor_parallel_1).*class GPTConfig\(",
    setup="gpt_config_setup",
    jobs=(
        Job(
            ("run_pretraining.py",),
            builder="pretraining",
            yaml="pretraining.yml",
            layout="gpt2-pretraining",
            mends=(hidden_pretraining, optimizer_state, adam_epsilon),
            trains=True,
            needs_tokenizer=False,
        ),
        Job(
            ("run_mnli_finetuning.py",),
            builder="mnli_finetuning",
            yaml="mnli_finetuning.yml",
            layout="gpt2-classification",
            mends=(optimizer_state, adam_epsilon, save_before_validation, single_cls),
            trains=True,
            counts_steps=False,
            labels=MNLI_LABELS,
        ),
        Job(
            ("run_mnli_validation.py",),
            builder="mnli_inference",
            yaml="mnli_finetuning.yml",
            layout="gpt2-classification",
            mends=(optional_load, single_cls),
        ),
        Job(
            ("run_generative_inference.py",),
            builder="generative_inference",
            yaml="inference.yml",
            layout="gpt2-generation",
            mends=(no_comparison,),
            generates=True,
        ),
    ),
)
