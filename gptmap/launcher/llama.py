"""The Llama application, which is llama in graphcore/examples."""

from __future__ import annotations

from typing import Any, Callable

from gptmap.architectures.llama.config import LlamaConfig
from gptmap.architectures.llama.mapping import MODEL_TYPE
from gptmap.errors import GptmapError
from gptmap.ipu.session import ADAPTATION
from gptmap.launcher.application import Changes, ExampleApplication, Job
from gptmap.launcher.llama_graph import LlamaAdaptation, patch_attention
from gptmap.launcher.mends import PIPELINE_FILE, end_of_input, set_prompt_format
from gptmap.model.config import ModelConfig

PIPELINE = "api.pipeline:LlamaPipeline"


def adapt_graph(changes: Changes) -> bool:
    """Give the graph the model's own rotary frequencies and QKV biases, in place of Llama 2's."""
    assert isinstance(changes.model, LlamaConfig)
    changes.expect("modelling/attention.py", r"self\.rotary_pos_emb_base=")
    adaptation = LlamaAdaptation(changes.model)

    def attach_to(config: Any) -> None:
        adaptation.check_fits(config)
        setattr(config, ADAPTATION, adaptation)

    changes.on_start.append(patch_attention)
    changes.on_config.append(attach_to)
    return True


def plain_prompts(changes: Changes) -> bool:
    """Stop the script from wrapping each prompt in Llama 2's chat text. Use the user's prompt format instead."""
    set_prompt_format(changes, PIPELINE, "prompt")
    return True


def pad_token(changes: Changes) -> bool:
    """Pad prompts with the end token.

    The pipeline uses token 0, which for many models is ordinary text and is printed.
    """
    if not changes.has_fault(
        PIPELINE_FILE, faulty=r"pad_token_id=0\n", mended=r"(?s)\A(?!.*pad_token_id=0\n).*class LlamaPipeline"
    ):
        return False

    def make_pipeline(make: Callable[..., None], pipeline: Any, *arguments: Any, **options: Any) -> None:
        make(pipeline, *arguments, **options)
        pipeline.tokenizer.pad_token = pipeline.tokenizer.eos_token

    changes.wrap(f"{PIPELINE}.__init__", make_pipeline)
    return True


def empty_answer(changes: Changes) -> bool:
    """Keep the pipeline from dividing by zero, in its report of latency, when the model generates no tokens."""

    def answer(generate: Callable[..., Any], pipeline: Any, *arguments: Any, **options: Any) -> Any:
        pipeline.decoded_result = None
        try:
            return generate(pipeline, *arguments, **options)
        except ZeroDivisionError:
            if pipeline.decoded_result is None:
                raise
            return pipeline.decoded_result

    changes.wrap(f"{PIPELINE}.__call__", answer)
    return True


def _check(config: Any, model: ModelConfig) -> None:
    has_grouped_heads = config.model.attention.kv_heads != config.model.attention.heads
    if config.execution.micro_batch_size > 1 and (has_grouped_heads or config.execution.use_cache):
        raise GptmapError(
            "Graphcore's Llama graph takes only one prompt at a time with grouped heads or the key-value cache. "
            "Set execution.micro_batch_size to 1."
        )


APPLICATION = ExampleApplication(
    "Llama",
    MODEL_TYPE,
    config_class="LlamaConfig",
    sign=r"class LlamaConfig\(",
    setup="llama_config_setup",
    jobs=(
        Job(
            ("run-inference.py",),
            builder="inference",
            yaml="inference.yml",
            layout="llama-lm",
            mends=(adapt_graph, plain_prompts, pad_token, empty_answer, end_of_input),
            generates=True,
            reads_prompts=True,
        ),
    ),
    check=_check,
)
