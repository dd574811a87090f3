"""Reading text and JSON Lines files into training examples and batches."""

from __future__ import annotations

import json
import os
import random
import re
from pathlib import Path
from typing import TYPE_CHECKING, Mapping, NamedTuple, Sequence, TypeVar

import torch

from gptmap.errors import GptmapError
from gptmap.formats.documents import read_text
from gptmap.training.recipes import DatasetSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")
LONE_SURROGATE = re.compile("[\ud800-\udfff]")
BLOCK_TOKENS = 128  # of a language model, unless the recipe says otherwise


class Record(NamedTuple):
    text: str
    pair: str | None = None
    label: str | int | None = None
    where: str = ""  # its line and file, for messages


class Example(NamedTuple):
    ids: Sequence[int]
    label: int = 0


def read_records(file: str, dataset: DatasetSection, labelled: bool) -> list[Record]:
    """Read a data file. A text file gives one record, and a JSON Lines file gives one for each line."""
    path = Path(os.path.expanduser(file))
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        if text.lstrip().startswith("["):
            raise GptmapError(f"{path} is one JSON array. Write it as JSON Lines, with one object on each line.")
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        return [_record(line, f"Line {number} of {path}", dataset, labelled) for number, line in lines]
    if labelled:
        raise GptmapError(f"A classifier needs labels, so {path} must be a JSON Lines file (.jsonl).")
    return [Record(text)]


def _record(line: str, where: str, dataset: DatasetSection, labelled: bool) -> Record:
    try:
        parsed = json.loads(line)
    except ValueError as error:
        raise GptmapError(f"{where} is not JSON: {error}. A JSON Lines file has one object on each line.") from error
    fields = parsed if isinstance(parsed, dict) else {}
    text = fields.get(dataset.text_field)
    pair = fields.get(dataset.pair_field) or ""
    if not isinstance(text, str) or not isinstance(pair, str):
        raise GptmapError(f"{where} has no text under {dataset.text_field!r}. See dataset.text_field.")
    if LONE_SURROGATE.search(text + pair):
        raise GptmapError(f"{where} has half of a character, such as an emoji that was cut. Mend or remove that line.")
    label = _label(fields.get(dataset.label_field), where, dataset.label_field) if labelled else None
    return Record(text, pair, label, where)


def _label(value: object, where: str, field: str) -> str | int:
    if isinstance(value, float) and value.is_integer():  # pandas writes these once a column has had a gap
        return int(value)
    if not isinstance(value, (str, int)):
        shown = "nothing" if value is None else f"{value!r:.40}"
        raise GptmapError(f"{where} has {shown} under {field!r}, and no name or whole number. See dataset.label_field.")
    return value


def token_blocks(records: Sequence[Record], tokenizer: PreTrainedTokenizerBase, length: int) -> list[Example]:
    ids = [token for record in records for token in (*_encode(tokenizer, record.text), tokenizer.eos_token_id)]
    return [Example(ids[start : start + length]) for start in range(0, len(ids) - 1, length)]


def labelled_sequences(
    records: Sequence[Record],
    tokenizer: PreTrainedTokenizerBase,
    classes: Mapping[str, int],
    positions: int,
    max_length: int | None,
) -> list[Example]:
    """Tokenize a classifier's training records. A pair of texts is joined with SEP, and each record ends with CLS.

    Long records are truncated only if `max_length` is set.
    """
    examples = []
    for record in records:
        first = _encode(tokenizer, record.text)
        second = _encode(tokenizer, record.pair) if record.pair else []
        separator = [tokenizer.sep_token_id] if record.pair else []
        if max_length:
            first, second = _truncate_longest_first(first, second, min(max_length, positions) - len(separator) - 1)
        ids = [*first, *separator, *second, tokenizer.cls_token_id]
        if len(ids) > positions:
            raise GptmapError(
                f"{record.where} has {len(ids):,} tokens, and the model has {positions:,} positions.\n"
                "Shorten it, or set dataset.max_length to truncate long texts."
            )
        examples.append(Example(ids, classes[str(record.label)]))
    return examples


def _truncate_longest_first(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """Truncate two texts to `room` tokens in total, shortening the longer one first."""
    kept = min(len(second), max(room // 2, room - len(first)))
    return first[: room - kept], second[:kept]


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
