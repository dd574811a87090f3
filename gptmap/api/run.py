"""The `run` function, which runs a model or a checkpoint on the CPU."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, Iterable, Iterator, List, Mapping, NamedTuple, Sequence, Union, cast

import numpy as np

from gptmap import limits
from gptmap.bridge.inputs import open_with
from gptmap.bridge.popxl_source import CheckpointOptions, PopxlLike, PopxlSource
from gptmap.bridge.runs import at_step, checkpoints_of_run, for_each_checkpoint
from gptmap.classifier import ClassifierMarks, classifier_marks
from gptmap.errors import GptmapError, NotFiniteError, command, option, os_errors, warn
from gptmap.execution.executor import Executor
from gptmap.formats.documents import read_text, read_text_parts
from gptmap.formats.stored import FLOATS, LazyArray, MemoryArray
from gptmap.graphs.operations import activation, token_losses
from gptmap.graphs.stages import Graph, Stage
from gptmap.graphs.variables import SUFFIXES, as_float32, spans
from gptmap.huggingface.assembly import assemble_model
from gptmap.huggingface.encoding import load_codec
from gptmap.huggingface.generation import GenerationSettings
from gptmap.huggingface.source import SourceOptions
from gptmap.huggingface.state_dict import HfStateDict, fullest_layout
from gptmap.ipu.graph import UnwrittenVariable, build_graph
from gptmap.ipu.probe import overflow_advice
from gptmap.ipu.sharding import OPTIM, Sharding
from gptmap.ipu.split import variable_steps
from gptmap.ipu.target import Target, retarget
from gptmap.kinds import ConfigLike, Globs, GraphName, PathLike, StepChoice, TokenizerLike, TorchLike, checked_arguments
from gptmap.model.mismatches import Severity, check_arithmetic
from gptmap.model.table import Task
from gptmap.model.unsharded import Model
from gptmap.progress import Progress, reporting
from gptmap.results.peaks import Float16Peak
from gptmap.results.run import Run
from gptmap.results.series import Series

WINDOW_TOKENS = 1024
NEW_TOKEN_COUNT = 20
HEAD_TOKENS = 256  # the logits of this many are held at a time
PART_CHARACTERS = 2**14  # a long text is encoded this much at a time
LONGEST_INPUT = 2**14  # for a model that states no length; each token takes a pass over all before it
RESIDENT_BYTES = 2**29  # of weights that are kept in float32, so that a small model is read only once


Texts = Union[Path, List[str]]


@os_errors()
def run(
    checkpoint: PopxlLike | TorchLike,
    *,
    text: PathLike | Sequence[str] | None = None,
    prompt: str | None = None,
    chat: bool = False,
    max_new_tokens: int | None = None,
    sequence_length: int | None = None,
    step: StepChoice | None = None,
    tokenizer: TokenizerLike | None = None,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    app_config: PathLike | None = None,
    preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    graph: GraphName | None = None,
    salvage: bool = False,
    allow_config_mismatch: bool = False,
    progress: Progress | bool | None = None,
) -> Run | Series:
    """Run a model or a checkpoint on the CPU in float32, shard by shard as the IPU's graph would. It needs no torch.

    Args:
        checkpoint: A PopXL checkpoint or session, any Hugging Face model, or a folder of checkpoints.
        text: A UTF-8 file, or a list of texts. A language model gives its loss on all of it. A classifier scores each
            line, or each text of the list; separate a pair of texts with a tab.
        prompt: A text to continue greedily, or to classify.
        chat: Put the prompt into the model's chat template, as the user's turn.
        max_new_tokens: The most tokens to add to the prompt. Default: 20.
        sequence_length: The text is run in windows of this many tokens. Default: 1024 or the model's maximum length,
            whichever is less.
        step: Which checkpoint to take from a folder of several: a step number, or "latest".
        tokenizer: The model's tokenizer, in place of the checkpoint's own: a live one, a path or a Hub id.
        config: The model's config, where the checkpoint has no gptmap.json: a path, a Hub id, a dict or a transformers
            config.
        revision: A branch, tag or commit on the Hub.
        prefix: If the source holds several models, take the one whose names start with this.
        ignore: Glob patterns for the names of tensors to drop, such as "v_head.*".
        adapter: A PEFT LoRA adapter to merge: a path or a Hub id.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of the preset in `app_config`. You can leave it out if only one matches the checkpoint.
        from_tp: The tensor-parallel degree of a memory-mapped folder that has no gptmap.json.
        from_tp2: The `tp2` of a memory-mapped folder that has no gptmap.json.
        graph: Whether a two-dimensional checkpoint is for the "stock" or the "corrected" graph, if its files do not
            say.
        salvage: Accept a checkpoint that is out of date, mixes two saves, or is larger than its config says.
        allow_config_mismatch: Accept a config that the stock graph does not support, and compute as the config says.
        progress: True shows a bar. A function is called with the steps that are done, and the total.

    Returns:
        The loss, the continuation or the scores, and the largest activations. For `text` on a folder of
        checkpoints and no `step`, it is a `Series` with the result of each.

    Raises:
        MismatchError: The variables are not those that the config describes.
        GptmapError: The input or an option is wrong, the layout has no head, or there is no tokenizer.
    """
    arguments = checked_arguments(
        locals(),
        SourceOptions,
        CheckpointOptions,
        own="checkpoint text prompt chat max_new_tokens sequence_length step allow_config_mismatch progress",
    )
    if (text is None) == (prompt is None):
        raise GptmapError(f"Give either a file to measure with {option('text')}, or a text with {option('prompt')}.")
    if prompt is None and (chat or max_new_tokens is not None):
        raise GptmapError(f"{option('chat', True) if chat else option('max_new_tokens')} goes with {option('prompt')}.")
    texts = _given_texts(text) if text is not None else [_checked("prompt", prompt)]
    most = limits.check_size(
        option("max_new_tokens"), NEW_TOKEN_COUNT if max_new_tokens is None else max_new_tokens, limits.DIMENSION
    )

    def examine(model: object, report: Progress | None) -> Run:
        opened = open_with(model, arguments)
        subject = (
            _of_checkpoint(opened, allow_config_mismatch) if isinstance(opened, PopxlSource) else _of_source(opened)
        )
        runner = _Runner(subject, sequence_length, report)
        if runner.layout.classifies and chat:
            raise GptmapError(f"A classifier writes no text, so leave out {option('chat', True)}.")
        if runner.layout.classifies:
            result = runner.classify(_lines(texts))
        else:
            result = runner.measure(texts) if prompt is None else runner.generate(prompt, most, chat)
        opened.origin.check_unchanged()
        return result

    with reporting(progress, counts_bytes=False) as report:
        if step is None and text is not None and (saved := checkpoints_of_run(checkpoint)):
            return for_each_checkpoint(Path(cast(PathLike, checkpoint)), saved, examine, report)
        (chosen,) = at_step(step, checkpoint)
        return examine(chosen, report)


class _Subject(NamedTuple):
    """The model that the `run` command executes, with its variables and its config."""

    model: Model
    sharding: Sharding
    variables: Mapping[str, LazyArray]
    description: str
    session_length: int | None = None


def _of_checkpoint(source: PopxlSource, allow_config_mismatch: bool) -> _Subject:
    source.check_config(allow_config_mismatch)
    model, sharding = source.read()
    return _Subject(model, sharding, source.variables, sharding.summary(), source.sequence_length)


def _of_source(source: HfStateDict) -> _Subject:
    """Prepare a Hugging Face model for `run`, by treating it as a float32 checkpoint of degree 1.

    Nothing is written.
    """
    model_type = source.config.model_type
    layout = fullest_layout(source)
    if layout.task is Task.BARE and model_type.head_is_tied:
        layout = model_type.layout_for(Task.GENERATION)
    # gptmap's own graphs follow the config, even where Graphcore's do not.
    mismatches = source.config.mismatches(layout)
    check_arithmetic([entry for entry in mismatches if entry.severity in (Severity.REFUSE, Severity.SLIGHT)], False)
    model = retarget(assemble_model(source, layout), layout)
    model.run_checks()
    sharding = Target(tp=1, dtype="float32").sharding(model.config, layout, moments=None)
    steps = variable_steps(model, sharding, pad_rows="zero")
    variables = {step.targets[0].name: UnwrittenVariable(step.targets[0], step.matrix) for step in steps}
    return _Subject(model, sharding, variables, f"{model.hf_class} from Hugging Face")


def _given_texts(text: object) -> Texts:
    if isinstance(text, (list, tuple)) and text:
        return [_checked("text", one) for one in text]
    if not isinstance(text, (str, os.PathLike)):
        raise GptmapError(f"{option('text')} takes a file or a list of texts, and {text!r:.80} is neither.")
    if not os.path.exists(os.path.expanduser(text)):
        raise GptmapError(
            f"There is no file {os.fspath(text)[:200]}.\n"
            "To measure a text itself, save it to a file or, in Python, pass it in a list."
        )
    return Path(os.path.expanduser(text))


def _checked(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise GptmapError(f"{option(name)} needs a text, not a {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise GptmapError(f"{option(name)} is not UTF-8 text.") from error
    return text


def _lines(texts: Texts) -> Sequence[str]:
    return read_text(texts).rstrip("\n").split("\n") if isinstance(texts, Path) else texts


def _in_parts(text: str) -> Iterator[str]:
    return (text[part] for part in spans(len(text), PART_CHARACTERS))


class _Runner:
    """Runs one model to measure a loss, continue a prompt or classify texts."""

    def __init__(self, subject: _Subject, sequence_length: int | None, progress: Progress | None) -> None:
        model = subject.model
        self.layout = model.layout
        self._config = model.config
        self._files = model.tokenizer_files
        self._sharding = subject.sharding
        self._description = subject.description
        if self.layout.task is Task.BARE:
            with_head = self._config.model_type.layout_for(Task.GENERATION).name
            raise GptmapError(f"{self.layout.name} has no head to run. Convert the model as {with_head}.")
        codec = load_codec(self._files, self._config)
        if codec is None:
            raise GptmapError(f"The model has no tokenizer. Name its own with {option('tokenizer')}.")
        Executor().check_values(model)  # a text would not reach every row of the embedding
        self._generation = GenerationSettings.read(self._files, self._config)
        self._config = self._config.updated(decoder_start_token_id=self._generation.start_token())
        own_names = self._config.model_type.table.hf_shapes(self.layout, self._config.sizes)
        variables = _partly_resident(subject.variables)
        self._graph: Graph[Any] = build_graph(self._config, self._sharding, variables, own_names)
        self._codec = codec
        self._progress = progress or (lambda done, total: None)
        session_length = subject.session_length
        meant_for = max(self._config.trained_length or 0, session_length or 0)
        self._longest = min(filter(None, (self._graph.positions, meant_for)), default=LONGEST_INPUT)
        self._window = min(filter(None, (WINDOW_TOKENS, self._longest, self._config.trained_length, session_length)))
        if sequence_length is not None:
            self._window = limits.check_size(option("sequence_length"), sequence_length, limits.DIMENSION)
            self._check_fits(self._window, "A window")
        self._peaks: list[Float16Peak] = []

    def measure(self, texts: Texts) -> Run:
        if self._graph.has_encoder:
            raise GptmapError(f"A model with an encoder has no loss on a text alone. Give it a {option('prompt')}.")
        total = 0.0
        tokens = 0
        predicted = 0
        for ids in self._windows(texts):
            *body, head = self._graph.stages(ids)
            hidden = self._graph.run(body, ids, self._peaks)
            for part in spans(len(ids) - 1, HEAD_TOKENS):
                logits = self._logits(head, hidden[part])[:, : self._config.vocab_size]
                total += float(token_losses(logits, ids[1:][part]).sum())
            tokens += len(ids)
            predicted += len(ids) - 1
        if not predicted:
            raise GptmapError("The text or its window is too short: a loss needs at least two tokens.")
        with np.errstate(over="ignore"):
            return self._result(tokens, loss=total / predicted, perplexity=float(np.exp(total / predicted)))

    def _windows(self, texts: Texts) -> Iterator[np.ndarray]:
        """Yield the tokens of each text in consecutive windows, and report the progress in bytes of text."""
        if isinstance(texts, Path):
            streams: list[Iterator[str]] = [read_text_parts(texts, PART_CHARACTERS)]
            size = texts.stat().st_size
        else:
            streams = [_in_parts(text) for text in texts]
            size = sum(len(text.encode()) for text in texts)
        bytes_read = 0
        tokens_read = 0
        tokens_done = 0

        def counted(parts: Iterator[str]) -> Iterator[str]:
            nonlocal bytes_read
            for part in parts:
                bytes_read += len(part.encode())
                yield part

        for parts in streams:
            waiting = np.zeros(0, int)
            for ids in self._codec.encode_stream(counted(parts)):
                waiting = np.append(waiting, self._within_vocabulary(ids))
                tokens_read += len(ids)
                while len(waiting) >= self._window:
                    self._progress(bytes_read * tokens_done // tokens_read, max(size, bytes_read))
                    yield waiting[: self._window]
                    waiting = waiting[self._window :]
                    tokens_done += self._window
            if len(waiting):
                yield waiting
                tokens_done += len(waiting)
        self._progress(max(size, bytes_read), max(size, bytes_read))

    def generate(self, prompt: str, most: int, chat: bool) -> Run:
        # A chat template writes the special tokens itself.
        ids = self._encode(self._codec.as_chat(prompt, self._files), special=False) if chat else self._encode(prompt)
        new = np.zeros(0, int)
        ends = self._generation.end_tokens()
        if not len(ids):
            raise GptmapError("The prompt has no tokens.")
        self._check_fits(len(ids) + most - 1, "The prompt with its continuation")
        if left_out := self._generation.beyond_greedy():
            settings = ", ".join(f"{key} = {value}" for key, value in left_out.items())
            warn(f"The text is plain greedy text, without the model's own generation settings: {settings}.")
        while len(new) < most and not (len(new) and new[-1] in ends):
            self._progress(len(new), most)
            logits = self._last_row(self._graph.stages_to_continue(ids, new), self._graph.first_input(ids, new))
            new = np.append(new, logits[: self._config.vocab_size].argmax())
        self._progress(most, most)
        text = self._decoded(ids.tolist(), new.tolist())
        return self._result(len(ids), text=text, stopped_at_once=bool(new[0] in ends))

    def classify(self, lines: Sequence[str]) -> Run:
        marks = classifier_marks(self._config, self._files)
        inputs = [self._classifier_input(line, marks, f"Line {number}") for number, line in enumerate(lines, 1)]
        scores = []
        for done, ids in enumerate(inputs):
            self._progress(done, len(inputs))
            logits = self._last_row(self._graph.stages(ids), ids).astype(float)
            scores.append(dict(zip(self._config.class_names, self._as_scores(logits).tolist())))
        self._progress(len(inputs), len(inputs))
        return self._result(sum(map(len, inputs)), scores=tuple(scores))

    def _classifier_input(self, line: str, marks: ClassifierMarks | None, where: str) -> np.ndarray:
        """Tokenize one line of a classifier's input, which is one text or two texts with a tab between them.

        SEP goes between the texts and CLS at the end, unless the classifier was trained without those tokens.
        """
        if not line.strip():
            raise GptmapError(f"{where} is empty, so there is nothing to classify.")
        first, tab, second = line.partition("\t")
        ids = self._encode(first, special=False).tolist()
        pair = self._encode(second, special=False).tolist()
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
            raise NotFiniteError(f"The output is not finite. See {command('inspect')} with {option('values', True)}.")
        return logits

    def _encode(self, text: str, special: bool = True) -> np.ndarray:
        return self._within_vocabulary(self._codec.encode(text, special=special))

    def _within_vocabulary(self, tokens: Sequence[int]) -> np.ndarray:
        ids = np.array(tokens, int)
        if ids.max(initial=0) >= self._config.vocab_size:
            raise GptmapError(
                f"The tokenizer gives the id {ids.max()}, and the model has {self._config.vocab_size} tokens. "
                f"Name the model's own with {option('tokenizer')}."
            )
        return ids

    def _decoded(self, prompt: list[int], new: list[int]) -> str:
        """Decode the new tokens.

        They are decoded with the prompt, because some tokenizers would drop a leading space.
        """
        start = self._codec.decode(prompt)
        whole = self._codec.decode(prompt + new)
        continues = whole.startswith(start) and not self._graph.has_encoder
        return whole[len(start) :] if continues else self._codec.decode(new)

    def _check_fits(self, tokens: int, what: str) -> None:
        if tokens > self._longest:
            raise GptmapError(f"{what} has {tokens} tokens, and the model has {self._longest} positions.")

    def _result(self, tokens: int, **figures: Any) -> Run:
        peaks = tuple(self._peaks) if self._sharding.dtype == "float16" else ()
        overflow = overflow_advice(peaks, self._config.model_type)
        return Run(self._description, tokens, float16_peaks=peaks, overflow=overflow, **figures)


def _highest(peaks: Sequence[Float16Peak]) -> list[Float16Peak]:
    """Reduce a list of large activations to the largest one of each kind in each layer."""
    highest: dict[tuple[str, int | None], Float16Peak] = {}
    for peak in peaks:
        if peak.value >= highest.setdefault((peak.place, peak.layer), peak).value:
            highest[peak.place, peak.layer] = peak
    return list(highest.values())


def _partly_resident(variables: Mapping[str, LazyArray]) -> dict[str, LazyArray]:
    """Load weights into memory up to a fixed limit. The others are read from their files in every forward pass."""
    resident = dict(variables)
    room = RESIDENT_BYTES
    for name, array in variables.items():
        size = 4 * math.prod(array.shape)
        if array.dtype in FLOATS and not name.startswith(OPTIM) and not name.endswith(SUFFIXES) and size <= room:
            resident[name] = MemoryArray(array.name, as_float32(array.read()))
            room -= size
    return resident
