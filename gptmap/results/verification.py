"""What `verify` returns."""

from __future__ import annotations

from dataclasses import dataclass

from gptmap.errors import printable
from gptmap.results.peaks import Float16Peak, describe_largest
from gptmap.results.result import Result
from gptmap.results.text import columns, labelled


@dataclass(frozen=True, repr=False)
class Verification(Result):
    """The result of `verify`. It is true if it passed, so `assert gptmap.verify(...)` works.

    The figures from `logit_error` to `rounding_loss` are None where the layout has no head to measure them with.

    Attributes:
        passed: Whether there are no failures.
        description: The layout, degrees and dtype that were checked.
        tokens: How many tokens were run.
        token_source: Where they came from.
        tolerance: The largest layer error that passes.
        layer_errors: For each layer, the largest error of any token, relative to the layer's update to the residual
            stream.
        first_divergent_layer: The first layer with a wrong element or too large an error, if any.
        failures: What is wrong, in sentences.
        notes: What was assumed, or could not be compared.
        logit_error: The largest difference from the source's logits, rounding included.
        top1_agreement: The share of positions at which both rank the same token first.
        source_loss: The source's loss on the tokens.
        checkpoint_loss: The checkpoint's loss over the source's vocabulary.
        padded_loss: The loss with the vocabulary's padding included in the softmax, if the training graph includes it.
        rounding_logit_error: How far the logits of transformers' own model move if its weights are only rounded.
        rounding_loss: How much that rounding adds to the loss.
        float16_peaks: The largest values that the graph holds in float16. Empty for a float32 checkpoint.
    """

    _SHOWN = "passed", "description", "logit_error"

    passed: bool
    description: str
    tokens: int
    token_source: str
    tolerance: float
    layer_errors: tuple[float, ...]
    first_divergent_layer: int | None
    failures: tuple[str, ...]
    notes: tuple[str, ...]
    logit_error: float | None = None
    top1_agreement: float | None = None
    source_loss: float | None = None
    checkpoint_loss: float | None = None
    padded_loss: float | None = None
    rounding_logit_error: float | None = None
    rounding_loss: float | None = None
    float16_peaks: tuple[Float16Peak, ...] = ()

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        figures = {
            "logit error": (self.logit_error, ".2g"),
            "top-1 agreement": (self.top1_agreement, ".1%"),
            "loss, source": (self.source_loss, ".4f"),
            "loss, checkpoint": (self.checkpoint_loss, ".4f"),
            "loss, with padding": (self.padded_loss, ".4f"),
            "rounding's logit error": (self.rounding_logit_error, ".2g"),
            "rounding's cost in loss": (self.rounding_loss, "+.4f"),
        }
        rows = [(name, format(value, spec)) for name, (value, spec) in figures.items() if value is not None]
        if self.float16_peaks:
            rows.append(("largest value in float16", describe_largest(self.float16_peaks)))
        lines = [
            self.description,
            f"{self.tokens} tokens: {self.token_source}",
            "",
            *_layers(self),
            "",
            *([*columns(rows), ""] if rows else []),
            *(labelled("note", note) for note in self.notes),
            *(labelled("fault", failure) for failure in self.failures),
            "PASS" if self.passed else "FAIL",
        ]
        return printable("\n".join(lines))


def _layers(result: Verification) -> list[str]:
    rows = [("layer", f"error (limit {result.tolerance:.0e})", "largest value" if result.float16_peaks else "", "")]
    for number, error in enumerate(result.layer_errors):
        peaks = [peak for peak in result.float16_peaks if peak.layer == number]
        diverges = number == result.first_divergent_layer or not error <= result.tolerance
        rows.append(
            (str(number), f"{error:.1e}", describe_largest(peaks) if peaks else "", "diverges" if diverges else "")
        )
    return columns(rows)
