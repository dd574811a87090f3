"""Running a checkpoint beside its source.

Three streams pass through the layers: the source as it is, the source rounded to the checkpoint's dtype, and the
checkpoint. The gate gives each sharded layer the rounded source's input, so neither rounding nor an earlier
layer's error can hide a fault.
"""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping

import numpy as np

from gptmap.formats.stored import Stored
from gptmap.verification.blocks import BLOCKS
from gptmap.verification.embeddings import check_embeddings, embed
from gptmap.verification.heads import check_choice, check_heads, check_padded_loss
from gptmap.verification.quantized import adopt_codes
from gptmap.verification.reference import Reference
from gptmap.verification.result import Findings, Verification
from gptmap.verification.tokens import Tokens
from gptmap.verification.variables import Variables

TOLERANCE = 2e-4  # docs/verification.md has the measured errors on both sides of it
SMALLEST_UPDATE = 1e-2  # of the input's norm: below that, float32 loses the update in the sum


def prove(
    state: Mapping[str, Stored],
    source: Mapping[str, Stored],
    config: Mapping[str, Any],
    tokens: Tokens,
    session_vocab: int,
    description: str,
    notes: Iterable[str],
) -> Verification:
    variables, findings, ids = Variables(state, config["n_embd"]), Findings(notes=list(notes)), tokens.ids
    reference = Reference(source, config, variables.dtype, len(ids))
    with np.errstate(all="ignore"):  # a wrong checkpoint may overflow; NaN fails every comparison
        check_embeddings(variables, reference, findings)
        streams, errors, divergent = embed(variables, reference, ids), [], None
        for number in range(config["n_layer"]):
            streams, error, fault = _run_layer(number, variables, reference, streams, config)
            errors.append(error)
            if fault and divergent is None:
                divergent = number
                findings.failures.append(f"Layer {number} is the first that diverges: {fault}.")
        logits = check_heads(variables, reference, streams, ids, findings)
        if logits is not None and variables.is_pretraining:
            check_padded_loss(logits, ids, config["vocab_size"], findings)
        elif logits is not None and variables.predicts_tokens:
            check_choice(logits, config["vocab_size"], session_vocab, findings)
    return Verification(
        passed=not findings.failures,
        description=description,
        tokens=len(ids),
        token_source=tokens.source,
        tolerance=TOLERANCE,
        layer_errors=tuple(errors),
        first_divergent_layer=divergent,
        failures=tuple(findings.failures),
        notes=tuple(findings.notes),
        **findings.figures,
    )


def _run_layer(
    number: int, variables: Variables, reference: Reference, streams: list[np.ndarray], config: Mapping[str, Any]
) -> tuple[list[np.ndarray], float, str]:
    (exact, rounded, own), scope = streams, f"decoder.{number}"
    reference.load_layer(number)
    exact = reference.run_layer(exact)
    reference.round_layer()
    is_quantized = variables.is_quantized(f"{scope}.attention.output.weight")
    strays = adopt_codes(variables, scope, reference.layer) if is_quantized else []
    expected = reference.run_layer(rounded)
    gated, own = BLOCKS[config["model_type"]](variables, scope, np.stack([rounded, own]), config)

    update = np.maximum(_norms(expected - rounded), SMALLEST_UPDATE * _norms(rounded))
    error, fault = float((_norms(gated - expected) / np.maximum(update, np.finfo(np.float32).tiny)).max()), ""
    if strays:
        fault = f"{strays[0]} is further from the source than the quantisation step"
    elif not error <= TOLERANCE:
        fault = f"its error is {error:.1e}, and the limit {TOLERANCE:.0e}"
    elif _bit_sum(_layer_values(variables, scope, is_quantized)) != _bit_sum(
        values for values in reference.layer.values() if values.ndim == 1 or not is_quantized
    ):
        fault = "it holds a value that the source's layer does not"
    return [exact, expected, own], error, fault


def _norms(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.norm(x, axis=-1))


def _layer_values(variables: Variables, scope: str, is_quantized: bool) -> Iterator[np.ndarray]:
    names = (name for name in variables.stored if name.startswith(f"{scope}."))
    return (variables.whole(name) for name in names if not (is_quantized and ".weight_" in name))


def _bit_sum(arrays: Iterable[np.ndarray]) -> int:
    """The same for any arrangement of the same values. It finds a change that is too small for the gate."""
    return sum(int(values.view(np.uint32).sum(dtype=np.uint64)) for values in arrays)
