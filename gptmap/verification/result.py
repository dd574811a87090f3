"""What `verify` returns."""

from __future__ import annotations

from dataclasses import dataclass, field

from gptmap.graphs.stages import Float16Peak
from gptmap.report import Result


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
        layer_errors: For each layer, the worst token's error, relative to what the layer adds to its input.
        first_divergent_layer: The first layer with a wrong element or too large an error, if any.
        failures: What is wrong, in sentences.
        notes: What was assumed, or could not be compared.
        logit_error: The largest difference from the source's logits, rounding included.
        top1_agreement: The share of positions at which both rank the same token first.
        source_loss: The source's loss on the tokens.
        checkpoint_loss: The checkpoint's loss over the source's vocabulary.
        padded_loss: Its loss over the padding too, if the training graph computes it so.
        rounding_logit_error: What casting and quantising alone do to the logits of transformers' own model.
        rounding_loss: What they add to its loss.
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


@dataclass
class Findings:
    """What the checks have found so far."""

    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    layer_errors: list[float] = field(default_factory=list)
    first_divergent_layer: int | None = None
    peaks: list[Float16Peak] = field(default_factory=list)
