"""The exact checks of embeddings and offsets, and the first layer's input."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from gptmap.verification.operations import look_up
from gptmap.verification.quantized import within_step
from gptmap.verification.reference import Reference
from gptmap.verification.result import Findings
from gptmap.verification.variables import POSITIONAL, WORD, Variables

TABLES = {WORD: "wte.weight", POSITIONAL: "wpe.weight"}
OFFSETS = {f"{WORD}.offset": WORD, f"{POSITIONAL}.offset": POSITIONAL, "loss.fwd.word_offset": WORD}


def check_embeddings(variables: Variables, reference: Reference, findings: Findings) -> None:
    for name, table in OFFSETS.items():
        if name in variables:
            found = variables.stored[name].read().ravel().tolist()
            expected = [i * variables.table_height(table) for i in range(variables.a)]
            if found != expected:
                findings.failures.append(f"The offsets in {variables.stored[name].name} are {found}, not {expected}.")
    for table, source in TABLES.items():
        if source in reference.tensors:
            check_rows(f"{table}.weight", variables.table_bands(table), source, reference, findings)


def check_rows(
    name: str,
    bands: Iterable[tuple[int, np.ndarray]],
    source: str,
    reference: Reference,
    findings: Findings,
    group: int = 0,
) -> None:
    """Every row that the source has: exactly, or within the step of quantisation groups of this size."""
    height = reference.tensors[source].shape[0]
    for first, rows in bands:
        if first >= height:
            return
        expected = reference.rounded(reference.rows(source, slice(first, min(first + len(rows), height))))
        rows = rows[: len(expected)]
        if group and not within_step(rows, expected, group):
            findings.failures.append(f"{name} is further from {source} than the quantisation step.")
            return
        if not group and not np.array_equal(rows, expected):
            row = first + int((rows != expected).any(axis=1).argmax())
            was_half = np.array_equal(rows, expected.astype(np.float16))
            cause = " It has been through float16: verify it in that dtype." * was_half
            findings.failures.append(f"{name} differs from {source}, first in row {row}.{cause}")
            return


def embed(variables: Variables, reference: Reference, ids: np.ndarray) -> list[np.ndarray]:
    """The input as the source, the rounded source and the checkpoint have it."""
    parts = []
    for table, indices in ((WORD, ids), (POSITIONAL, np.arange(len(ids)))):
        if TABLES[table] in reference.tensors:
            exact = reference.look_up(TABLES[table], indices)
            parts.append([exact, reference.rounded(exact), look_up(variables, table, indices)])
    return list(np.add.reduce(parts))
