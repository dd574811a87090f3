"""Converting classifiers between transformers and Graphcore's GPT-2 application.

Graphcore's classifier has three new tokens at the end of its vocabulary: PAD, SEP and CLS. It reads its score at CLS,
and its score head has a bias. transformers' classifier has no new tokens and no such bias, and it reads its score at
the last token that is not padding.

On the way in, the config gains the tokens and the classes, and the model gains their rows and a score head. On the way
out, the bias is folded into the final norm, and the tokenizer learns to append CLS. The family's `Classifier` changes
the weights, and this module decides when.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from gptmap.errors import GptmapError, option, warn
from gptmap.formats.tokenizer_files import FAST, MERGES, VOCAB, has_vocabulary
from gptmap.formats.tokenizer_json import (
    DAMAGE,
    add_tokens,
    assign_roles,
    byte_level_tokenizer,
    count_tokens,
    ids_after_adding,
    pair_template,
    read_documents,
    special_ids,
    token_ids,
)
from gptmap.model.config import ModelConfig
from gptmap.model.table import Layout
from gptmap.model.unsharded import Model

NEW_TOKEN_KEYS = ("pad_token_id", "sep_token_id", "cls_token_id")


def as_tokenizer_shows(config: ModelConfig, tokenizer_files: Mapping[str, Path]) -> ModelConfig:
    """Check with the tokenizer whether a vocabulary really ends with a classifier's PAD, SEP and CLS.

    If it has other tokens there, return a config that records this.
    """
    classifier = config.model_type.application.edits.classifier
    owning = replace(config, owns_last_rows=True)
    if classifier is None or owning.has_new_tokens or not config.has_new_tokens:
        return config
    with suppress(GptmapError, *DAMAGE):
        ids = token_ids(read_documents(tokenizer_files))
        own_ids = [number for token, number in ids.items() if token not in classifier.new_tokens.values()]
        if config.vocab_without_new_tokens <= max(own_ids) < config.vocab_size:
            return owning
    return config


def with_counted_tokens(config: ModelConfig, tokenizer_files: Mapping[str, Path]) -> ModelConfig:
    """Detect that a model already has rows for PAD, SEP and CLS, and record that in its config.

    The sign is an embedding with three more rows than the tokenizer has tokens.
    """
    classifier = config.model_type.application.edits.classifier
    if classifier is None or config.has_new_tokens:
        return as_tokenizer_shows(config, tokenizer_files)
    new_tokens = classifier.new_tokens.values()
    size = (
        count_tokens(tokenizer_files, without=new_tokens) if has_vocabulary(tokenizer_files) else classifier.usual_vocab
    )
    if size and config.vocab_size == size + len(new_tokens):
        return config.updated(vocab_size=size).with_new_tokens()
    return config


def config_on_the_ipu(config: ModelConfig, layout: Layout) -> ModelConfig:
    """Return the config of the model that a session holds. On the IPU, a classifier has new tokens and a score head."""
    classifier = config.model_type.application.edits.classifier
    if not (classifier and layout.classifies):
        return config
    classes = config.classes or config.labelled_classes or classifier.default_classes
    return replace(config.with_new_tokens(), classes=classes)


def _with_pad_token(config: ModelConfig, vocab: int, tokenizer_files: Mapping[str, Path]) -> ModelConfig:
    """Fill in the pad token of a classifier whose config has none.

    This uses Graphcore's `<|pad|>` if the embedding has a row for it, and otherwise the tokenizer's own pad token.
    """
    if "pad_token_id" not in config.other and config.with_new_tokens().vocab_size == vocab > config.vocab_size:
        config = config.updated(vocab_size=vocab, pad_token_id=config.vocab_size)
    if "pad_token_id" in config.other:
        return config
    tokenizers_pad = special_ids(tokenizer_files).get("pad_token_id")
    return config if tokenizers_pad is None else config.updated(pad_token_id=tokenizers_pad)


def warn_of_odd_labels(config: ModelConfig) -> None:
    labels = config.labels
    if labels is None or len(labels) not in (0, config.classes):
        warn(f"id2label does not name the classes 0 to {config.classes - 1}, so exports call them LABEL_0 and so on.")


def with_score_head(config: ModelConfig, classes: int, vocab: int, tokenizer_files: Mapping[str, Path]) -> ModelConfig:
    """Return a copy of a config that describes a classifier with this number of classes."""
    config = replace(config, classes=classes)
    warn_of_odd_labels(config)
    return _with_pad_token(config, vocab, tokenizer_files)


def as_adapted_classifier(config: ModelConfig) -> ModelConfig:
    """Return the config of a language model to which an adapter has added a score head."""
    config = config.updated(architectures=[config.model_type.classes.classifier])
    has_one_label = len(config.labels or ()) == 1  # some language models' configs have one, which means nothing
    return config.with_labels([]) if has_one_label else config


def with_heads_of(config: ModelConfig, layout: Layout, stored_classes: int) -> ModelConfig:
    """Adapt a config to a layout. For a classifier's layout, this adds the classes and the tokens PAD, SEP and CLS."""
    if not layout.classifies:
        return replace(config, classes=0)
    return replace(config.with_new_tokens(), classes=config.classes or stored_classes)


def with_vocabulary_of_state(
    config: ModelConfig, layout: Layout, recorded: ModelConfig | None, tokenizer_files: Mapping[str, Path]
) -> ModelConfig:
    """Make a config agree with a checkpoint on whether the vocabulary has a classifier's PAD, SEP and CLS tokens."""
    if recorded is None:
        return (with_counted_tokens if layout.classifies else as_tokenizer_shows)(config, tokenizer_files)
    if not layout.classifies:
        config = as_tokenizer_shows(config, tokenizer_files)
        recorded = as_tokenizer_shows(recorded, tokenizer_files)
    if config.has_new_tokens and config.vocab_size == recorded.vocab_size:
        return config
    if recorded.has_new_tokens and config.vocab_size in (recorded.vocab_without_new_tokens, recorded.vocab_size):
        token_ids = {key: recorded.other[key] for key in NEW_TOKEN_KEYS if key in recorded.other}
        return replace(config, owns_last_rows=False).updated(vocab_size=recorded.vocab_size, **token_ids)
    return config


def for_task_of(model: Model, layout: Layout, classes: int | None, seed: int) -> Model:
    """Add a classifier's tokens and score head if the layout classifies, and otherwise drop any score head."""
    classifier = model.edits.classifier
    if classifier and layout.classifies:
        return classifier.from_model(model, classes, seed)
    if classes is not None:
        raise GptmapError(f"{option('classes')} sizes a classifier's head, and {layout.name} has none.")
    if model.config.classes:
        warn(f"{layout.name} has no score head, so the classifier's is dropped.")
    return replace(model, config=replace(model.config, classes=0))


def without_unused_tokens(model: Model) -> Model:
    """Remove the embedding rows that were added for PAD, SEP and CLS, unless they have been trained."""
    classifier = model.edits.classifier
    if classifier is None:
        return model
    model = classifier.without_unused_tokens(model)
    if model.config.has_new_tokens:
        warn(
            "Training has used the classifier's new tokens, so the export keeps their rows. To resume, build the "
            "model and the tokenizer from the export, and not from the run's original."
        )
    return model


def without_score_bias(model: Model, dtype: str) -> Model:
    """Fold a classifier's score bias into its final norm, because transformers' classifier has no such bias."""
    classifier = model.edits.classifier
    return classifier.without_score_bias(model, dtype) if classifier and model.layout.classifies else model


def with_labels(model: Model, labels: str | Sequence[str] | None) -> Model:
    """Give a classifier's classes the names that the user chose."""
    if labels is None:
        return model
    if not model.layout.classifies:
        raise GptmapError(f"{option('labels')} names a classifier's classes, and {model.layout.name} has none.")
    names = [name.strip() for name in labels.split(",")] if isinstance(labels, str) else list(map(str, labels))
    if len(names) != model.config.classes or len(set(names)) != len(names) or not all(names):
        raise GptmapError(
            f"The score head has {model.config.classes} classes, so {option('labels')} needs that many different "
            f"names. It has {names}."
        )
    return replace(model, config=model.config.with_labels(names))


def with_exported_tokenizer(model: Model, salvage: bool) -> tuple[Model, dict[str, bytes | Path]]:
    """Prepare the tokenizer files for an export. Return them, and the model with its pad token set to match.

    A classifier's tokenizer gains PAD, SEP and CLS. Any other tokenizer is copied unchanged.
    """
    config = model.config
    files = model.tokenizer_files
    classifier = model.edits.classifier
    if classifier is None or not config.has_new_tokens or not has_vocabulary(files) or _pads_by_itself(config, files):
        return model, dict(files)
    documents = dict(read_documents(files))
    roles = dict(classifier.new_tokens)
    try:
        new_ids = ids_after_adding(documents, list(roles.values()))
        if not _has_rows_for(new_ids, documents, model, salvage):
            return model, dict(files)
        add_tokens(documents, new_ids)
        if _pads_as_the_application(config):
            model = replace(model, config=config.updated(pad_token_id=new_ids[roles["pad_token"]]))
        else:
            del roles["pad_token"]
        assign_roles(documents, roles)
        if _reads_at_cls(model, config):
            if FAST not in documents:
                documents[FAST] = byte_level_tokenizer(documents, files[MERGES])
            documents[FAST]["post_processor"] = pair_template(roles["sep_token"], roles["cls_token"], new_ids)
    except DAMAGE as error:
        raise GptmapError(
            f"The tokenizer files in {next(iter(files.values())).parent} are not as transformers writes them "
            f"({error!r}), so the classifier's tokens cannot be added.\nMend or remove them."
        ) from error
    before = read_documents(files)
    edited = [name for name in documents if documents[name] != before.get(name)]
    return model, {**files, **{name: json.dumps(documents[name]).encode() for name in edited}}


class ClassifierMarks(NamedTuple):
    sep: int
    cls: int


def classifier_marks(config: ModelConfig, tokenizer_files: Mapping[str, Path]) -> ClassifierMarks | None:
    """Return the ids of SEP and CLS for a classifier whose inputs end with CLS, and None for any other model."""
    classifier = config.model_type.application.edits.classifier
    if classifier is None or not _pads_as_the_application(config) or _pads_by_itself(config, tokenizer_files):
        return None
    roles = classifier.new_tokens
    ids = ids_after_adding(read_documents(tokenizer_files), list(roles.values()))
    if max(ids.values()) >= config.vocab_size:
        raise GptmapError(f"The tokenizer is too large for the model. Name the run's own with {option('tokenizer')}.")
    return ClassifierMarks(ids[roles["sep_token"]], ids[roles["cls_token"]])


def exported_pad_token(config: ModelConfig, tokenizer_files: Mapping[str, Path]) -> object:
    """Return the pad token id that a classifier's export would have."""
    classifier = config.model_type.application.edits.classifier
    if classifier and config.has_new_tokens and _pads_as_the_application(config) and has_vocabulary(tokenizer_files):
        with suppress(GptmapError, *DAMAGE):
            tokens = list(classifier.new_tokens.values())
            if not _pads_by_itself(config, tokenizer_files):
                return ids_after_adding(read_documents(tokenizer_files), tokens)[tokens[0]]
    return config.other.get("pad_token_id")


def _pads_as_the_application(config: ModelConfig) -> bool:
    """Whether the config's pad token is the PAD that Graphcore's classifier adds, and not one of the model's own."""
    return config.other.get("pad_token_id") == config.vocab_without_new_tokens


def _pads_by_itself(config: ModelConfig, tokenizer_files: Mapping[str, Path]) -> bool:
    """Whether a model's own pad token could be mistaken for the PAD token that Graphcore's classifier adds.

    That happens if its id is the vocabulary size minus 3. Checkpoints from gptmap 2.0 have no added rows for such a
    model.
    """
    is_the_tokenizers = special_ids(tokenizer_files).get("pad_token_id") == config.other.get("pad_token_id")
    return is_the_tokenizers and as_tokenizer_shows(config, tokenizer_files).owns_last_rows


def _reads_at_cls(model: Model, config: ModelConfig) -> bool:
    return model.layout.classifies and _pads_as_the_application(config)


def _has_rows_for(new_ids: Mapping[str, int], documents: Mapping[str, Any], model: Model, salvage: bool) -> bool:
    """Whether the model's embedding has rows for the ids that PAD, SEP and CLS would get in its tokenizer.

    If not, and the classifier needs CLS, this raises an error.
    """
    config = model.config
    is_readable = FAST in documents or VOCAB in documents
    if not _reads_at_cls(model, config):
        return is_readable and list(new_ids.values()) == list(range(config.vocab_without_new_tokens, config.vocab_size))
    if is_readable and max(new_ids.values()) < config.vocab_size:
        return True
    fault = (
        f"The classifier reads its score at CLS, but the tokenizer's JSON files give no id below the model's "
        f"{config.vocab_size} for each of PAD, SEP and CLS."
    )
    if not salvage:
        raise GptmapError(
            f"{fault}\nName the run's own with {option('tokenizer')}, or copy it as it is with "
            f"{option('salvage', True)}."
        )
    warn(f"{fault} It is copied without them.")
    return False
