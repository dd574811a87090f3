"""Finding torch's Adam state in a file, a training run's folder or a live optimizer."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from gptmap.errors import GptmapError, warn
from gptmap.formats.diagnosis import weights_format
from gptmap.formats.documents import read_json
from gptmap.formats.source_file import SourceFile
from gptmap.formats.torch_tensors import as_stored
from gptmap.huggingface.headers import read_saved
from gptmap.kinds import HasStateDict, TorchLike

OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin", "latest_optimizer.pt")
TRAINING_FILES = ("training_state.pt", "ckpt.pt")  # which hold an optimizer among other things
TRAINER_STATE = "trainer_state.json"
SEARCH_DEPTH = 3


@dataclass(frozen=True)
class SavedAdam:
    groups: Sequence[Mapping[str, Any]]
    state: Mapping[object, Any]  # by each parameter's number or name
    files: tuple[SourceFile, ...] = ()
    folder: Path | None = None  # if it was given as a run's folder
    trainer_state: Mapping[str, Any] | None = None


def open_optimizer(optimizer: TorchLike) -> SavedAdam:
    if not isinstance(optimizer, (str, os.PathLike)):
        saved = optimizer.state_dict() if isinstance(optimizer, HasStateDict) else optimizer
        return SavedAdam(*_adam_in(saved, "The optimizer state"))
    path = Path(os.path.expanduser(optimizer))
    folder = path if path.is_dir() else None
    files = [SourceFile(_file_in(folder) if folder else path)]
    if weights_format(files[0]) != "torch":
        raise GptmapError(f"{files[0].path} is a safetensors file, which cannot hold an optimizer's state dict.")
    groups, state = _adam_in(read_saved(files[0]), str(files[0].path))
    trainer_state = None
    if folder and (folder / TRAINER_STATE).is_file():
        files.append(SourceFile(folder / TRAINER_STATE))
        trainer_state = read_json(folder / TRAINER_STATE)
        steps = trainer_state.get("global_step")
        if type(steps) is not int or steps < 0:
            raise GptmapError(f"global_step in {folder / TRAINER_STATE} is {steps!r}; it must be a count of steps.")
    return SavedAdam(groups, state, tuple(files), folder, trainer_state)


def number(value: object) -> float:
    """A step count or a rate, which torch may hold as a tensor."""
    tensor = as_stored("a number", value)
    return float(value if tensor is None else tensor.read().item())  # type: ignore[arg-type]


def _file_in(folder: Path) -> Path:
    for name in (*OPTIMIZER_FILES, *TRAINING_FILES):
        if (folder / name).exists():
            return folder / name
    raise GptmapError(f"{folder} holds no optimizer: none of {', '.join(OPTIMIZER_FILES)}. Name its file.")


def _state_dicts(saved: object, depth: int = SEARCH_DEPTH) -> Iterator[Mapping[str, Any]]:
    if isinstance(saved, Mapping) and "state" in saved and "param_groups" in saved:
        yield saved
    elif depth and isinstance(saved, (Mapping, list, tuple)):
        for inner in saved.values() if isinstance(saved, Mapping) else saved:
            yield from _state_dicts(inner, depth - 1)


def _adam_in(saved: object, where: str) -> tuple[Sequence[Mapping[str, Any]], Mapping[object, Any]]:
    found = list(_state_dicts(saved))
    if isinstance(saved, Mapping) and len(found) > 1:  # a scheduler's state may hold the optimizer's again
        found = list(_state_dicts(saved.get("optimizer"))) or found
    if not found:
        raise GptmapError(f"{where} has no `state` and `param_groups`. Save optimizer.state_dict().")
    if len(found) > 1:
        raise GptmapError(f"{where} holds {len(found)} optimizers. Save the state dict of the model's own alone.")
    if "ipu_state" in found[0]:
        raise GptmapError(
            f"{where} is PopTorch's optimizer. Its moments are in ipu_state, under names that only its compiled graph "
            "knows, so they cannot be carried over.\nLeave it out, or start with fresh state."
        )
    groups, state = found[0]["param_groups"], found[0]["state"]
    are_groups = isinstance(groups, (list, tuple)) and all(
        isinstance(group, Mapping) and isinstance(group.get("params"), (list, tuple)) for group in groups
    )
    if not are_groups or not isinstance(state, Mapping):
        raise GptmapError(f"{where} is not the state dict of torch.optim.Adam or AdamW.")
    _check_variant([group for group in groups if group["params"]])
    return groups, state


def _check_variant(groups: Sequence[Mapping[str, Any]]) -> None:
    for group in groups:
        if "betas" not in group:
            raise GptmapError("The optimizer has no betas, so it is not Adam or AdamW.")
        for setting in ("amsgrad", "maximize"):
            if group.get(setting):
                raise GptmapError(f"The optimizer uses {setting}, which the IPU's Adam has no state for.")
    if any(group.get("decoupled_weight_decay") is False and group.get("weight_decay") for group in groups):
        warn("The optimizer adds weight decay to the gradient. The IPU's optimizer and the export are AdamW.")
