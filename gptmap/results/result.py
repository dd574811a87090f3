"""The base class of all results."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


REPR_CHARACTERS = 200


class Result:
    """The base class of what public functions return.

    Its `str` is what the command prints, and its `repr` is one line.
    """

    _SHOWN: ClassVar[tuple[str, ...]]  # the attributes that `repr` has

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._SHOWN if getattr(self, name) is not None)
        line = f"{type(self).__name__}({values})"
        return line if len(line) <= REPR_CHARACTERS else f"{line[: REPR_CHARACTERS - 4]}...)"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def as_json(result: DataclassInstance) -> str:
    """Return a result as JSON text. NaN and infinity become null, since JSON lacks them."""
    finite = json.loads(json.dumps(asdict(result), default=str), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2)
