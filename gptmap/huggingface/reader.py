"""From a Hugging Face source to the logical model, with every key accounted for."""

from __future__ import annotations

from functools import partial
from typing import Mapping

from gptmap.errors import GptmapError, warn
from gptmap.formats.stored import FLOATS, Stored
from gptmap.huggingface.names import EMBEDDING, HEAD, HEAD_BIAS, SCORE, saved_name
from gptmap.huggingface.source import Source
from gptmap.huggingface.table import assemble, hf_shapes
from gptmap.model.logical import Model
from gptmap.model.table import Layout, Task
from gptmap.report import Report, count_layers
from gptmap.tensors.matrix import Leaf, same_values


def read_model(source: Source, layout: Layout) -> Model:
    """The weights that the layout needs, but for a score head that is still to be made."""
    check_keys(source, layout)
    config, tensors = source.config, source.tensors
    if layout.task is config.default_layout.task is Task.CLASSIFICATION and SCORE not in tensors:
        warn(f"The config is a classifier's, but the weights have no {SCORE}. The score head is untrained.")
    table = config.architecture.weights(layout, config.sizes.layers)
    present = [weight for weight in table if weight.hf and weight.hf[0] in tensors]
    must_be_tied = config.architecture.tied_head and layout.predicts_tokens and HEAD in tensors
    return Model(
        config,
        layout,
        weights={weight.key: assemble(weight, tensors) for weight in present},
        names={weight.key: " + ".join(tensors[name].name for name in weight.hf) for weight in present},
        origin=source.origin,
        tokenizer=source.tokenizer,
        checks=(partial(_check_tied, tensors),) if must_be_tied else (),
    )


def check_keys(source: Source, layout: Layout) -> None:
    config, tensors, report = source.config, source.tensors, Report(unknown=list(source.strays))
    expected = hf_shapes(config, layout)
    if not config.classes:
        expected.pop(SCORE, None)
    ignored = () if layout.predicts_tokens else (HEAD, HEAD_BIAS)
    is_untied = config.fields.get("tie_word_embeddings") is False
    if layout.predicts_tokens and (HEAD in tensors or is_untied):
        expected[HEAD] = expected[EMBEDDING]

    layers = count_layers(tensors)
    if layers and layers != config.sizes.layers:
        report.causes.append(f"The config has {config.sizes.layers} layers and the weights have {layers}.")
    if SCORE in tensors and SCORE not in expected and config.architecture.tied_head:
        report.causes.append(f"The model is a classifier, and {layout.name} has no place for its score head.")
    if any(0 in tensor.shape for tensor in tensors.values()):
        report.causes.append("Empty tensors come from a ZeRO-3 save that was not gathered: run zero_to_fp32.py.")
    is_prefixed = any("transformer." in tensor.name for tensor in tensors.values())
    report.missing += [saved_name(name, is_prefixed) for name in expected if name not in tensors]
    for name, tensor in tensors.items():
        if name in expected:
            report.compare(tensor.name, tensor.shape, expected[name])
            if tensor.dtype not in FLOATS:
                report.malformed.append(f"{tensor.name} is {tensor.dtype}, expected floats: dequantise it first")
        elif name not in ignored:
            report.unknown.append(tensor.name)
    report.raise_any(f"The weights are not those of this {config.architecture.title} config in {layout.name}.")


def _check_tied(tensors: Mapping[str, Stored]) -> None:
    head, embedding = tensors[HEAD], tensors[EMBEDDING]
    if head is not embedding and not same_values(Leaf(head), Leaf(embedding)):
        raise GptmapError(
            f"{head.name} differs from {embedding.name}, but the IPU's head is tied to the embedding.\n"
            "Tie them and fine-tune, or convert the body alone with --layout gpt2-model."
        )
