"""What `run` returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Mapping

from gptmap.errors import without_controls
from gptmap.results.peaks import Float16Peak, describe_largest
from gptmap.results.result import Result
from gptmap.results.text import columns, labelled

STOPPED_AT_ONCE = "The model stopped at once: its first token was an end token. A chat model may need --chat."


@dataclass(frozen=True, repr=False)
class Run(Result):
    """The result of `run`: a loss, a continuation or scores. It is false if a float16 checkpoint overflows.

    Attributes:
        description: The layout, degrees and dtype that were run.
        tokens: How many tokens the text or the prompt has.
        loss: The mean cross-entropy of the text's tokens. The first token of each window is not predicted.
        perplexity: e to the power of the loss.
        text: The continuation of the prompt.
        scores: For each line of a classifier's input, the probability of each label. A model with a single output gives
            its raw value.
        float16_peaks: The largest values that the graph holds in float16. Empty for a float32 checkpoint.
        overflow: Which activations overflow float16, if any do.
        stopped_at_once: Whether the first new token was an end token, so that there is no text.
        step: The number in its folder's name, if it is part of a `Series`.
        path: Its folder, if it is part of a `Series`.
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
    stopped_at_once: bool = False
    step: int | None = None
    path: Path | None = None

    def __bool__(self) -> bool:
        return self.overflow is None

    def __str__(self) -> str:
        rows = [("tokens", f"{self.tokens:,}")]
        if self.loss is not None:
            rows += [("loss", f"{self.loss:.4f}"), ("perplexity", f"{self.perplexity:,.2f}")]
        if self.float16_peaks:
            rows.append(("largest value in float16", describe_largest(self.float16_peaks)))
        paragraphs = [[self.description], columns(rows)]
        if self.text is not None:
            paragraphs.append([STOPPED_AT_ONCE if self.stopped_at_once else self.text])
        if self.scores:
            lines = [(number, *(f"{score:.4f}" for score in own.values())) for number, own in enumerate(self.scores, 1)]
            paragraphs.append(columns([("line", *self.scores[0]), *lines]))
        if self.overflow:
            paragraphs.append([labelled("fault", self.overflow)])
        return without_controls("\n\n".join("\n".join(lines) for lines in paragraphs))
