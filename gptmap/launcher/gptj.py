"""The GPT-J application, which is gpt_j in graphcore/examples."""

from __future__ import annotations

from typing import Any, Callable

from gptmap.architectures.gptj.mapping import MODEL_TYPE
from gptmap.errors import GptmapError
from gptmap.launcher.application import Changes, ExampleApplication, Job
from gptmap.launcher.mends import SESSION, adam_epsilon, no_comparison
from gptmap.model.config import ModelConfig

COUNTER = "mean_accum_counter"


def attach(changes: Changes) -> bool:
    """Attach the session to the IPUs before the first training step. The script forgets to, and would crash."""
    if changes.script_has(r"with \w*session\w*:|__enter__\("):
        return False
    changes.wrap(f"{SESSION}.run", _attach_and_run)
    return True


def _attach_and_run(run: Callable[..., Any], session: Any, *arguments: Any, **options: Any) -> Any:
    if not session.is_attached:
        session.__enter__()  # the launcher detaches, and so fetches, when the script ends
    return run(session, *arguments, **options)


def gradient_norm(changes: Changes) -> bool:
    """Fix gradient clipping, whose norm wrongly includes the variable that counts accumulated batches."""
    definition = r"def global_norm_reduce\(.*\n"
    has_fault = changes.has_fault(
        "finetuning.py",
        faulty=definition + r"for g in grads\.tensors:\nops\.add_",
        mended=definition + rf"(.*\n){{0,2}}.*{COUNTER}",
    )
    if has_fault:
        changes.wrap("finetuning:global_norm_reduce", _reduce_without_counter)
    return has_fault


def _reduce_without_counter(reduce: Callable[..., None], config: Any, norm: Any, gradients: Any) -> None:
    own = {name: tensor for name, tensor in gradients.to_dict().items() if not name.endswith(COUNTER)}
    reduce(config, norm, type(gradients).from_dict(own))


def _check(config: Any, model: ModelConfig) -> None:
    if config.execution.tensor_parallel * config.execution.data_parallel == 1:
        raise GptmapError("Graphcore's GPT-J scripts fail on a single IPU. Use a degree of 2 or more.")


APPLICATION = ExampleApplication(
    "GPT-J",
    MODEL_TYPE,
    config_class="GPTJConfig",
    sign=r"class GPTJConfig\(",
    setup="gptj_config_setup",
    jobs=(
        Job(
            ("run_finetuning.py",),
            builder="finetuning",
            yaml="finetuning.yml",
            layout="gptj-lm",
            mends=(attach, gradient_norm, adam_epsilon),
            trains=True,
        ),
        Job(
            ("run_validation.py", "run_inference.py"),
            builder="inference",
            yaml="inference.yml",
            layout="gptj-lm",
            mends=(no_comparison,),
            generates=True,
        ),
    ),
    check=_check,
)
