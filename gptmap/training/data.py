"""Local text and JSON Lines files as examples and batches."""

from __future__ import annotations

import json
import os
import random
from pathlib import Path
from typing import TYPE_CHECKING, Mapping, NamedTuple, Sequence, TypeVar

import torch

from gptmap.errors import GptmapError
from gptmap.formats.documents import read_text
from gptmap.training.recipes import DatasetSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")


class Record(NamedTuple):
    text: str
    pair: str | None = None
    label: str | int | None = None


class Example(NamedTuple):
    ids: Sequence[int]
    label: int = 0


def read_records(file: str, dataset: DatasetSection, labelled: bool) -> list[Record]:
    """A text file is one record. A .jsonl file has one on each line."""
    path = Path(os.path.expanduser(file))
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        return [_record(line, f"Line {number} of {path}", dataset, labelled) for number, line in lines]
    if labelled:
        raise GptmapError(f"A classifier needs labels, so {path} must be a JSON Lines file (.jsonl).")
    return [Record(text)]


def _record(line: str, where: str, dataset: DatasetSection, labelled: bool) -> Record:
    try:
        fields = json.loads(line)
    except ValueError as error:
        raise GptmapError(f"{where} is not JSON: {error}.") from error
    get = fields.get if isinstance(fields, dict) else {}.get
    record = Record(get(dataset.text_field), get(dataset.pair_field), get(dataset.label_field))  # type: ignore[arg-type]
    if not isinstance(record.text, str) or not isinstance(record.pair or "", str):
        raise GptmapError(f"{where} has no text under {dataset.text_field!r}. See dataset.text_field.")
    if labelled and not isinstance(record.label, (str, int)):
        raise GptmapError(f"{where} has no name or number under {dataset.label_field!r}. See dataset.label_field.")
    return record


def token_blocks(records: Sequence[Record], tokenizer: PreTrainedTokenizerBase, length: int) -> list[Example]:
    ids = [token for record in records for token in (*_encode(tokenizer, record.text), tokenizer.eos_token_id)]
    return [Example(ids[start : start + length]) for start in range(0, len(ids) - 1, length)]


def labelled_sequences(
    records: Sequence[Record], tokenizer: PreTrainedTokenizerBase, length: int, classes: Mapping[str, int]
) -> list[Example]:
    """`text [SEP pair] CLS`: the score is read at the last unpadded token."""
    examples = []
    for record in records:
        pair = [tokenizer.sep_token_id, *_encode(tokenizer, record.pair)] if record.pair else []
        ids = [*_encode(tokenizer, record.text), *pair][: length - 1]
        examples.append(Example([*ids, tokenizer.cls_token_id], classes[str(record.label)]))
    return examples


def _encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def hold_out(examples: Sequence[T], fraction: float, seed: int) -> tuple[list[T], list[T]]:
    count = min(len(examples), max(1, round(fraction * len(examples))))
    held = set(random.Random(seed).sample(range(len(examples)), count))
    kept = [example for number, example in enumerate(examples) if number not in held]
    return kept, [examples[number] for number in sorted(held)]


def collate(examples: Sequence[Example], pad_id: int) -> dict[str, torch.Tensor]:
    width = max(len(example.ids) for example in examples)
    return {
        "input_ids": torch.tensor([[*ids, *[pad_id] * (width - len(ids))] for ids, _ in examples]),
        "attention_mask": torch.tensor([[int(n < len(ids)) for n in range(width)] for ids, _ in examples]),
        "labels": torch.tensor([example.label for example in examples]),
    }
