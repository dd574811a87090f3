"""The functions behind the names that PopXL applications already call. The session decides the layout."""

from __future__ import annotations

from typing import Any

import numpy as np

from gptmap.api.loading import session_mapping
from gptmap.ipu.session import Session


def map_hf_model(
    config: Any,
    session: Session,
    hf_model: Any,
    *,
    pad_rows: str | None = None,
    seed: int | None = None,
    allow_config_mismatch: bool = False,
) -> dict[Any, np.ndarray]:
    """{variable: array} for `session.write_variables_data`. `config` is the application's; the model is not changed."""
    return session_mapping(config, session, hf_model, pad_rows, seed, allow_config_mismatch)


def map_pretrained(
    config: Any,
    session: Session,
    pretrained: Any,
    *,
    pad_rows: str | None = None,
    seed: int | None = None,
    allow_config_mismatch: bool = False,
) -> dict[Any, np.ndarray]:
    """{variable: array} for `session.write_variables_data`. `config` is the application's; the model is not changed."""
    return session_mapping(config, session, pretrained, pad_rows, seed, allow_config_mismatch)
