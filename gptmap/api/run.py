"""Running a checkpoint's own shards on the CPU."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any, Iterable, Mapping, Sequence, cast

import numpy as np

from gptmap import limits
from gptmap.api.popxl_source import CheckpointOptions, PopxlLike, PopxlSource, open_popxl
from gptmap.errors import GptmapError, command, option, os_errors
from gptmap.formats.documents import read_json, read_text
from gptmap.formats.stored import FLOATS, LazyArray, MemoryArray
from gptmap.graphs.operations import activation, token_losses
from gptmap.graphs.stages import Float16Peak, Graph, Stage, describe_overflow
from gptmap.graphs.variables import SUFFIXES, as_float32, spans
from gptmap.huggingface.encoding import load_codec
from gptmap.huggingface.tokenizer import ClassifierMarks, classifier_marks
from gptmap.huggingface.tokenizer_files import GENERATION
from gptmap.ipu.overflow import build_graph, way_out_of_overflow
from gptmap.ipu.sharding import OPTIM
from gptmap.kinds import ConfigLike, GraphName, PathLike, TokenizerLike, options_of
from gptmap.model.table import Task
from gptmap.report import Progress, Result, reporting

WINDOW_TOKENS, NEW_TOKEN_COUNT = 1024, 20
HEAD_TOKENS = 256  # the logits of this many are held at a time
RESIDENT_BYTES = 2**29  # of weights that are kept in float32, so that a small model is read only once


@dataclass(frozen=True, repr=False)
class Run(Result):
    """What `run` measured or generated. It is false if a float16 checkpoint overflows.

    Attributes:
        description: The layout, degrees and dtype that were run.
        tokens: How many tokens the text or the prompt has.
        loss: The mean cross-entropy of each token of the text that is not the first of its window.
        perplexity: e to the power of the loss.
        text: The continuation of the prompt.
        scores: For each line of a classifier's input, the probability of each label. One output is given as it is.
        float16_peaks: The largest values that the graph holds in float16. Empty for a float32 checkpoint.
        overflow: Where those pass float16's range, if they do.
    """

    _SHOWN = "tokens", "loss", "text"

    description: str
    tokens: int
    loss: float | None = None
    perplexity: float | None = None
    text: str | None = None
    scores: tuple[Mapping[str, float], ...] | None = None
    float16_peaks: tuple[Float16Peak, ...] = ()
    overflow: str | None = None

    def __bool__(self) -> bool:
        return self.overflow is None


@os_errors()
def run(
    checkpoint: PopxlLike,
    *,
    text: PathLike | None = None,
    prompt: str | None = None,
    max_new_tokens: int | None = None,
    sequence_length: int | None = None,
    tokenizer: TokenizerLike | None = None,
    config: ConfigLike | None = None,
    app_config: PathLike | None = None,
    preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    graph: GraphName | None = None,
    salvage: bool = False,
    allow_config_mismatch: bool = False,
    progress: Progress | bool | None = None,
) -> Run:
    """Run a checkpoint's shards through the graph's arithmetic on the CPU, in float32. It needs no torch.

    Args:
        checkpoint: A PopXL checkpoint's folder, or a live session.
        text: A UTF-8 file. All of it is measured, or each of its lines is classified. A tab parts the two of a pair.
        prompt: A text to continue greedily, or to classify.
        max_new_tokens: The most tokens to add to the prompt. Default: 20.
        sequence_length: The tokens in each window of the text. Default: 1024, or the positions if those are fewer.
        tokenizer: The model's tokenizer, in place of the checkpoint's own: a live one, a path or a Hub id.
        config: The model's config, where the checkpoint has no gptmap.json: a path, a Hub id, a dict or a transformers
            config.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of its preset. It may be left out if only one fits the shapes.
        from_tp: The degree of headerless files that come without gptmap.json.
        from_tp2: Their second degree.
        graph: Which two-dimensional graph the checkpoint is for, where neither its shapes nor gptmap.json show that.
        salvage: Take a checkpoint that is stale, mixed or larger than its config, which is otherwise refused.
        allow_config_mismatch: Accept a config that only an adapted graph computes, and run that graph.
        progress: True shows a bar. A function is called with the steps that are done, and the total.

    Returns:
        The loss, the continuation or the scores, and the largest values on the way.

    Raises:
        MismatchError: The variables are not those that the config describes.
        GptmapError: The input or an option is wrong, the layout has no head, or there is no tokenizer.
    """
    options = options_of(CheckpointOptions, locals())
    if (text is None) == (prompt is None):
        raise GptmapError(f"Give either a file to measure with {option('text')}, or a text with {option('prompt')}.")
    if max_new_tokens is not None and prompt is None:
        raise GptmapError(f"{option('max_new_tokens')} goes with {option('prompt')}.")
    if text is not None and not os.path.exists(os.path.expanduser(text)):
        raise GptmapError(f"There is no file {os.fspath(text)[:200]}. Give a text itself with {option('prompt')}.")
    content = _checked(prompt) if text is None else read_text(text)
    source = open_popxl(checkpoint, options)
    source.check_config(allow_config_mismatch)
    with reporting(progress, counts_bytes=False) as report:
        runner = _Runner(source, sequence_length, report)
        if runner.layout.classifies:
            result = runner.classify(content.rstrip("\n").split("\n") if text is not None else [content])
        elif text is not None:
            result = runner.measure(content, os.fspath(text))
        else:
            count = NEW_TOKEN_COUNT if max_new_tokens is None else max_new_tokens
            result = runner.generate(content, limits.check_size(option("max_new_tokens"), count, limits.DIMENSION))
    source.origin.check_unchanged()
    return result


def _checked(prompt: object) -> str:
    if not isinstance(prompt, str):
        raise GptmapError(f"{option('prompt')} takes one text, not a {type(prompt).__name__}.")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise GptmapError(f"{option('prompt')} is not UTF-8 text.") from error
    return prompt


class _Runner:
    def __init__(self, source: PopxlSource, sequence_length: int | None, progress: Progress | None) -> None:
        model, self._sharding = source.read()
        self._config, self.layout, self._files = model.config, model.layout, source.state.companions
        if self.layout.task is Task.BARE:
            with_head = self._config.model_type.layout_for(Task.GENERATION).name
            raise GptmapError(f"{self.layout.name} has no head to run. Convert the model as {with_head}.")
        codec = load_codec(self._files, self._config)
        if codec is None:
            raise GptmapError(f"{source.state.where} has no tokenizer. Name the model's with {option('tokenizer')}.")
        own_names = self._config.model_type.table.hf_shapes(self.layout, self._config.sizes)
        variables = _partly_resident(source.state.variables)
        self._graph: Graph[Any] = build_graph(self._config, self._sharding, variables, own_names)
        self._codec, self._progress = codec, progress or (lambda done, total: None)
        self._longest = self._graph.positions or limits.DIMENSION
        stated = self._config.other.get("max_position_embeddings"), source.state.sequence_length
        self._window = min(WINDOW_TOKENS, self._longest, *(length for length in stated if isinstance(length, int)))
        if sequence_length is not None:
            self._window = limits.check_size(option("sequence_length"), sequence_length, limits.DIMENSION)
            self._check_fits(self._window, "A window")
        self._peaks: list[Float16Peak] = []

    def measure(self, content: str, where: str) -> Run:
        if self._graph.has_encoder:
            raise GptmapError(f"A model with an encoder has no loss on a text alone. Give it a {option('prompt')}.")
        ids = self._encode(content)
        if len(ids) < 2 or self._window < 2:
            raise GptmapError(f"{where} or its window is too short: a loss needs at least two tokens.")
        total, count = 0.0, 0
        for window in spans(len(ids), self._window):
            self._progress(window.start, len(ids))
            own = ids[window]
            *body, head = self._graph.stages(own)
            hidden = self._graph.run(body, own, self._peaks)
            for part in spans(len(own) - 1, HEAD_TOKENS):
                logits = self._logits(head, hidden[part])[:, : self._config.vocab_size]
                total += float(token_losses(logits, own[1:][part]).sum())
            count += len(own) - 1
        self._progress(len(ids), len(ids))
        with np.errstate(over="ignore"):
            return self._result(len(ids), loss=total / count, perplexity=float(np.exp(total / count)))

    def generate(self, prompt: str, most: int) -> Run:
        ids, new, ends = self._encode(prompt), np.zeros(0, int), self._end_tokens()
        if not len(ids):
            raise GptmapError("The prompt has no tokens.")
        self._check_fits(len(ids) + most - 1, "The prompt with its continuation")
        while len(new) < most and not (len(new) and new[-1] in ends):
            self._progress(len(new), most)
            logits = self._last_row(self._graph.stages_to_continue(ids, new), self._graph.first_input(ids, new))
            new = np.append(new, logits[: self._config.vocab_size].argmax())
        self._progress(most, most)
        return self._result(len(ids), text=self._decoded(ids.tolist(), new.tolist()))

    def classify(self, lines: Sequence[str]) -> Run:
        marks, scores, tokens = classifier_marks(self._config, self._files), [], 0
        for number, line in enumerate(lines):
            self._progress(number, len(lines))
            ids = self._classifier_input(line, marks, f"Line {number + 1}")
            logits = self._last_row(self._graph.stages(ids), ids).astype(float)
            scores.append(dict(zip(self._config.class_names, self._as_scores(logits).tolist())))
            tokens += len(ids)
        self._progress(len(lines), len(lines))
        return self._result(tokens, scores=tuple(scores))

    def _classifier_input(self, line: str, marks: ClassifierMarks | None, where: str) -> np.ndarray:
        """Build `text SEP pair CLS` as the application does, unless the head was trained without those tokens."""
        if not line.strip():
            raise GptmapError(f"{where} is empty, so there is nothing to classify.")
        first, tab, second = line.partition("\t")
        ids, pair = self._encode(first, special=False).tolist(), self._encode(second, special=False).tolist()
        if marks and tab:
            ids.append(marks.sep)
        ids += [*pair, marks.cls] if marks else pair
        if not ids:
            raise GptmapError(f"{where} has no tokens to classify.")
        while len(ids) > 1 and ids[-1] == self._config.other.get("pad_token_id"):
            ids.pop()  # the score is that of the last token that is not padding
        self._check_fits(len(ids), where)
        return np.array(ids)

    def _as_scores(self, logits: np.ndarray) -> np.ndarray:
        kind = self._config.other.get("problem_type")
        if len(logits) == 1 or kind == "regression":
            return logits
        if kind == "multi_label_classification":
            return activation("sigmoid")(logits)
        weights = np.exp(logits - logits.max())
        return np.asarray(weights / weights.sum())

    def _last_row(self, stages: Iterable[Stage], ids: np.ndarray) -> np.ndarray:
        *body, head = stages
        return self._logits(head, self._graph.run(body, ids, self._peaks)[-1:]).ravel()

    def _logits(self, head: Stage, hidden: np.ndarray) -> np.ndarray:
        logits = self._graph.run([head], hidden, self._peaks)
        self._peaks = _highest(self._peaks)
        if not np.isfinite(logits).all():
            raise GptmapError(f"The output is not finite. See {command('inspect')} with {option('values', True)}.")
        return logits

    def _encode(self, text: str, special: bool = True) -> np.ndarray:
        ids = np.array(self._codec.encode(text, special=special), int)
        if ids.max(initial=0) >= self._config.vocab_size:
            raise GptmapError(
                f"The tokenizer gives the id {ids.max()}, and the model has {self._config.vocab_size} tokens. "
                f"Name the model's own with {option('tokenizer')}."
            )
        return ids

    def _decoded(self, prompt: list[int], new: list[int]) -> str:
        """Some tokenizers drop the space before a text's first word, so a continuation is decoded with its prompt."""
        start, whole = self._codec.decode(prompt), self._codec.decode(prompt + new)
        continues = whole.startswith(start) and not self._graph.has_encoder
        return whole[len(start) :] if continues else self._codec.decode(new)

    def _end_tokens(self) -> list[int]:
        settings = read_json(self._files[GENERATION]) if GENERATION in self._files else {}
        ends = settings.get("eos_token_id", self._config.other.get("eos_token_id"))
        tokens = [limits.whole(end) for end in (ends if isinstance(ends, list) else [ends]) if end is not None]
        if not all(isinstance(token, int) for token in tokens):
            raise GptmapError(f"eos_token_id is {ends!r}; it must be a token's id, or a list of those.")
        return cast("list[int]", tokens)

    def _check_fits(self, tokens: int, what: str) -> None:
        if tokens > self._longest:
            raise GptmapError(f"{what} has {tokens} tokens, and the checkpoint has {self._longest} positions.")

    def _result(self, tokens: int, **found: Any) -> Run:
        peaks = tuple(self._peaks) if self._sharding.dtype == "float16" else ()
        overflow = describe_overflow(peaks)
        advised = overflow and f"{overflow} {way_out_of_overflow(self._config.model_type)}"
        return Run(self._sharding.summary(), tokens, float16_peaks=peaks, overflow=advised, **found)


def _highest(peaks: Sequence[Float16Peak]) -> list[Float16Peak]:
    """Keep the largest value at each place of each layer, in the order of the graph."""
    highest: dict[tuple[str, int | None], Float16Peak] = {}
    for peak in peaks:
        if peak.value >= highest.setdefault((peak.place, peak.layer), peak).value:
            highest[peak.place, peak.layer] = peak
    return list(highest.values())


def _partly_resident(variables: Mapping[str, LazyArray]) -> dict[str, LazyArray]:
    """Keep as many weights in memory as fit the allowance. The others are read again for each pass."""
    resident, room = dict(variables), RESIDENT_BYTES
    for name, array in variables.items():
        size = 4 * math.prod(array.shape)
        if array.dtype in FLOATS and not name.startswith(OPTIM) and not name.endswith(SUFFIXES) and size <= room:
            resident[name] = MemoryArray(array.name, as_float32(array.read()))
            room -= size
    return resident
