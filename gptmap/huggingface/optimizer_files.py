"""Finding torch's Adam state in a file, a training run's folder or a live optimizer."""

from __future__ import annotations

import math
import os
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Collection, Iterator, Mapping, Sequence

from gptmap.errors import GptmapError, warn
from gptmap.formats.diagnosis import weights_format
from gptmap.formats.documents import read_json
from gptmap.formats.source_file import SourceFile
from gptmap.formats.torch_tensors import as_stored
from gptmap.huggingface.headers import is_tensor, read_saved
from gptmap.kinds import HasStateDict, TorchLike

OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin", "latest_optimizer.pt")
TRAINING_FILES = ("training_state.pt", "ckpt.pt")  # which hold an optimizer among other things
TRAINER_STATE = "trainer_state.json"
SEARCH_DEPTH = 3
MOMENTS = ("exp_avg", "exp_avg_sq")
SUPPORTED = "gptmap carries the state of torch.optim.Adam and AdamW."


@dataclass(frozen=True)
class SavedAdam:
    groups: Sequence[Mapping[str, Any]]
    state: Mapping[object, Any]  # by each parameter's number or name
    files: tuple[SourceFile, ...] = ()
    folder: Path | None = None  # if it was given as a run's folder
    trainer_state: Mapping[str, Any] | None = None


@contextmanager
def as_adam_state() -> Iterator[None]:
    """Anything may stand anywhere in a state dict. What cannot be used as Adam's is refused."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        if isinstance(error, GptmapError):
            raise
        raise GptmapError(f"The optimizer state is not that of torch.optim.Adam or AdamW ({error!r}).") from error


def open_optimizer(optimizer: TorchLike, read_already: Collection[SourceFile] = ()) -> SavedAdam:
    """`read_already` are the model's own files, one of which may hold the optimizer too."""
    if not isinstance(optimizer, (str, os.PathLike)):
        saved = optimizer.state_dict() if isinstance(optimizer, HasStateDict) else optimizer
        return _adam_in(saved, "The optimizer state")
    path = Path(os.path.expanduser(optimizer))
    if not path.is_dir():
        return _read_file(SourceFile(path), read_already)
    adam = replace(_read_file(SourceFile(_file_in(path)), read_already), folder=path)
    return _with_trainer_state(adam, path / TRAINER_STATE) if (path / TRAINER_STATE).is_file() else adam


def number(value: object) -> float:
    """A step count or a rate, which torch may hold as a tensor."""
    tensor = as_stored("a number", value)
    plain = value if tensor is None or math.prod(tensor.shape) != 1 else tensor.read().item()
    if not isinstance(plain, Real) or not math.isfinite(plain):
        raise GptmapError(f"The optimizer has {str(plain)[:80]} where a step count or a rate should be.\n{SUPPORTED}")
    return float(plain)


def _read_file(file: SourceFile, read_already: Collection[SourceFile]) -> SavedAdam:
    if weights_format(file) != "torch":
        raise GptmapError(f"{file.path} is a safetensors file, which cannot hold an optimizer's state dict.")
    is_read_already = any(file.path.samefile(other.path) for other in read_already)
    return replace(_adam_in(read_saved(file, is_read_already), str(file.path)), files=(file,))


def _with_trainer_state(adam: SavedAdam, path: Path) -> SavedAdam:
    file, trainer_state = SourceFile(path), read_json(path)
    steps = trainer_state.get("global_step")
    if type(steps) is not int or steps < 0:
        raise GptmapError(f"global_step in {path} is {steps!r}; it must be a count of steps.")
    return replace(adam, files=(*adam.files, file), trainer_state=trainer_state)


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


def _only_state_dict(saved: object, where: str) -> Mapping[str, Any]:
    found = list(_state_dicts(saved))
    if isinstance(saved, Mapping) and len(found) > 1:  # a scheduler's state may hold the optimizer's again
        found = list(_state_dicts(saved.get("optimizer"))) or found
    if not found:
        raise GptmapError(f"{where} has no `state` and `param_groups`. Save optimizer.state_dict().")
    if len(found) > 1:
        raise GptmapError(f"{where} holds {len(found)} optimizers. Save the state dict of the model's own alone.")
    return found[0]


@as_adam_state()
def _adam_in(saved: object, where: str) -> SavedAdam:
    state_dict = _only_state_dict(saved, where)
    if "ipu_state" in state_dict:
        raise GptmapError(
            f"{where} is PopTorch's optimizer. Its moments are in ipu_state, under names that only its compiled graph "
            "knows, so they cannot be carried over.\nLeave it out, or start with fresh state."
        )
    groups, state = state_dict["param_groups"], state_dict["state"]
    if not isinstance(groups, (list, tuple)) or not all(map(_is_group, groups)) or not isinstance(state, Mapping):
        raise GptmapError(f"{where} is not the state dict of torch.optim.Adam or AdamW.")
    _check_variant([group for group in groups if group["params"]])
    _check_no_other_state(state)
    return SavedAdam(groups, state)


def _is_group(group: object) -> bool:
    return isinstance(group, Mapping) and isinstance(group.get("params"), (list, tuple))


def _check_no_other_state(state: Mapping[object, Any]) -> None:
    """Adam's relatives have its two moments, and more."""
    for own in filter(None, state.values()):
        others = [str(key) for key, value in own.items() if is_tensor(value) and key not in (*MOMENTS, "step")]
        if others:
            raise GptmapError(f"The optimizer keeps {', '.join(others)}, so it is not Adam or AdamW.\n{SUPPORTED}")


def _check_variant(groups: Sequence[Mapping[str, Any]]) -> None:
    for group in groups:
        if "betas" not in group:
            raise GptmapError("The optimizer has no betas, so it is not Adam or AdamW.")
        for setting in ("amsgrad", "maximize"):
            if group.get(setting):
                raise GptmapError(f"The optimizer uses {setting}, which the IPU's Adam has no state for.")
    if any(group.get("decoupled_weight_decay") is False and group.get("weight_decay") for group in groups):
        warn("The optimizer adds weight decay to the gradient. The IPU's optimizer and the export are AdamW.")
