"""Reading DeepSpeed's ZeRO checkpoints, of stages 1 to 3.

Each rank's optimizer file has its part of the float32 master weights, and of Adam's moments, in flat buffers. The model
file says which tensors those hold. Below stage 3 it also has all weights, rounded to 16 bits.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.diagnosis import damaged
from gptmap.formats.documents import read_text
from gptmap.formats.sharded.grid import GridArray, Run, chunks_of_runs
from gptmap.formats.sharded.shards import Shards, check_ranks_differ, missing_file
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, FileArray, LazyArray
from gptmap.formats.torch_reader import read_torch

OPTIMIZER_FILES = "*zero_pp_rank_*_optim_states.pt"
OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(?P<rank>[0-9]{1,9})_mp_rank_00_optim_states\.pt")
MODEL_FILE = "mp_rank_00_model_states.pt"
UNSUPPORTED_FILES = {
    r"expert_|expp_rank_": "a mixture of experts",
    r"^layer_[0-9]+": "a pipeline",
    r"mp_rank_(?!00_)": "a model-parallel run",
}
COMPARED_VALUES = 512  # at each end of each rank's part of a tensor
# Half a unit in the last place, as a share of the value.
ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
SMALLEST_FLOAT16 = 2.0**-24


def find(folder: Path, for_optimizer: bool) -> Path | None:
    if any(folder.glob(OPTIMIZER_FILES)):
        return folder
    saves = sorted({file.parent.name for file in folder.glob(f"*/{OPTIMIZER_FILES}")})
    if not (folder / "latest").is_file():
        saves = [name for name in saves if name.startswith("global_step")]
        if len(saves) > 1:
            raise GptmapError(f"{folder} holds {', '.join(saves)}, and no file `latest`. Name one of them.")
        return folder / saves[0] if saves else None
    latest = read_text(folder / "latest").strip()
    if saves and latest not in saves:
        raise GptmapError(f"{folder / 'latest'} names {latest}, which has no shards. They are in {', '.join(saves)}.")
    return folder / latest if saves else None


def read(folder: Path) -> Shards:
    _check_is_supported(folder)
    ranks = _read_ranks(folder)
    is_stage_3 = ranks[0].is_stage_3
    names = [f"zero_pp_rank_{rank}_{MODEL_FILE}" for rank in range(len(ranks))] if is_stage_3 else [MODEL_FILE]
    models = [_read_model(folder / name, is_first=name == names[0]) for name in names]
    _check_same_step(models, [model.step for model in models])
    model = models[0]

    with _understanding(model.file):
        layout = _Stage3Layout(ranks, model) if is_stage_3 else _FlatLayout(ranks, model)
        weights = layout.tensors(lambda rank: rank.masters)
        if not is_stage_3:
            _check_rounds_to_module(layout, model)
        weights = _with_the_rest(weights, _frozen_tensors(models) if is_stage_3 else {}, model)
    tensors = {f"module.{name}": tensor for name, tensor in weights.items()}
    paths = {f"module.{name}": ("module", name) for name in weights}
    with _understanding(ranks[0].file):
        moments, values = _optimizer_entries(layout, ranks[0])
    files = (*(rank.file for rank in ranks), *(own.file for own in models))
    return Shards(folder, files, {**tensors, **moments}, values, paths)


def _check_is_supported(folder: Path) -> None:
    for pattern, kind in UNSUPPORTED_FILES.items():
        for file in sorted(folder.glob("*_states.pt")):
            if re.search(pattern, file.name):
                raise _unsupported(file, kind)


def _unsupported(file: Path, kind: str) -> GptmapError:
    return GptmapError(f"{file} belongs to {kind}, and gptmap reads only ZeRO's data-parallel checkpoints.")


@contextmanager
def _understanding(file: SourceFile) -> Iterator[None]:
    """Return a context that reports any lookup or type error as a file which is not in DeepSpeed's format."""
    try:
        yield
    except GptmapError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise damaged(file.path, f"it is not as DeepSpeed writes it: {error!r}") from error


class _Rank(NamedTuple):
    """The contents of one rank's DeepSpeed optimizer file: its part of the float32 weights and of Adam's moments."""

    file: SourceFile
    is_stage_3: bool
    rank_count: int
    masters: list[FileArray]
    paddings: Sequence[int]  # the unused values at the end of each buffer
    gaps: Sequence[Sequence[int]] | None  # the unused values after each tensor of each group
    moments: dict[str, list[FileArray]]  # Adam's buffers by their kind, laid out as the masters are
    steps: list[float | None]  # of each buffer
    groups: Sequence[Mapping[str, Any]]


def _read_ranks(folder: Path) -> list[_Rank]:
    paths: dict[int, Path] = {}
    for path in sorted(folder.glob(OPTIMIZER_FILES)):
        match = OPTIMIZER_FILE.fullmatch(path.name)
        if match and paths.setdefault(int(match["rank"]), path) != path:
            raise GptmapError(f"{path} and {paths[int(match['rank'])].name} are the same rank, so two saves are mixed.")
    if not paths:
        raise missing_file(folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    ranks = [_read_rank(SourceFile(paths[number])) for number in sorted(paths)]
    first = ranks[0]
    for number in range(first.rank_count):
        if number not in paths:
            raise missing_file(folder / re.sub("pp_rank_[0-9]+", f"pp_rank_{number}", first.file.path.name))
    for number, rank in enumerate(ranks):
        if number >= first.rank_count or not _are_alike(rank, first):
            raise GptmapError(
                f"{rank.file.path} is laid out otherwise than {first.file.path.name}, so two saves are mixed."
            )
    _check_same_step(ranks, [rank.steps for rank in ranks])
    check_ranks_differ(rank.file for rank in ranks)
    return ranks


def _are_alike(first: _Rank, second: _Rank) -> bool:
    """Whether two ranks have the same stage, rank count and buffer sizes, as ranks of one save must."""

    def form(rank: _Rank) -> object:
        dtypes = [buffer.dtype for buffers in (rank.masters, *rank.moments.values()) for buffer in buffers]
        return rank.is_stage_3, rank.rank_count, list(rank.moments), dtypes, rank.gaps

    def padded_lengths(rank: _Rank) -> list[set[int]]:
        """Return two possible lengths for each of a rank's buffers: without its padding, and with it."""
        return [{master.shape[0], master.shape[0] + padding} for master, padding in zip(rank.masters, rank.paddings)]

    return form(first) == form(second) and all(a & b for a, b in zip(padded_lengths(first), padded_lengths(second)))


def _check_same_step(parts: Sequence[_Rank | _ModelFile], steps: Sequence[object]) -> None:
    for part, step in zip(parts, steps):
        if step != steps[0]:
            raise GptmapError(
                f"{part.file.path} is at step {step}, and {parts[0].file.path.name} at {steps[0]}, "
                "so two saves are mixed."
            )


def _read_rank(file: SourceFile) -> _Rank:
    content: Any = read_torch(file).content
    with _understanding(file):
        saved = content["optimizer_state_dict"]
        is_stage_3 = "fp32_flat_groups" in saved
        buffers = saved["fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"]
        masters = [_flat(buffer, file) for buffer in buffers]
        adam = saved["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"]
        if isinstance(adam, list):
            raise _unsupported(file.path, "an elastic checkpoint")
        counts = np.unique(saved["partition_count"])
        if len(counts) != 1 or saved.get("ds_zero_partition_groups"):
            raise _unsupported(file.path, "a mixture of experts")
        paddings = saved.get("group_paddings") or [0] * len(masters)
        states = [adam["state"][number] for number in range(len(masters))] if adam["state"] else []
        kinds = [kind for kind, value in (states[0] if states else {}).items() if getattr(value, "shape", ())]
        moments = {kind: [_flat(state[kind], file) for state in states] for kind in kinds if kind != "step"}
        for buffers in moments.values():
            for buffer, master, padding in zip(buffers, masters, paddings):
                if not master.shape[0] <= buffer.shape[0] <= master.shape[0] + padding:
                    raise ValueError("a moment has another length than its weights")
        groups = adam["param_groups"]
        steps = [_step(state, _group_of(number, groups)) for number, state in enumerate(states)]
        gaps = saved.get("param_alignment_paddings")
        return _Rank(file, is_stage_3, int(counts[0]), masters, paddings, gaps, moments, steps, groups)


def _flat(tensor: Any, file: SourceFile) -> FileArray:
    """View a stored contiguous tensor as a one-dimensional array, without reading it."""
    spec = ArraySpec(tensor.name, (math.prod(tensor.shape),), tensor.dtype)
    if isinstance(tensor, FileArray):
        return FileArray(spec, tensor.file, tensor.offset, tensor.checked)
    if spec.nbytes:
        raise ValueError(f"{tensor.name} is not contiguous")
    return FileArray(spec, file)


def _group_of(buffer: int, groups: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    (group,) = (group for group in groups if buffer in group["params"])
    return group


def _step(state: Mapping[str, Any], group: Mapping[str, Any]) -> float | None:
    """Return Adam's step count. Older releases of FusedAdam keep it in the parameter group, not with each parameter."""
    step = state.get("step", group.get("step"))
    return float(step.read().item()) if isinstance(step, LazyArray) else step


class _ModelFile(NamedTuple):
    """The contents of a DeepSpeed model file. At stage 3 each rank has one, and only the first is kept in full."""

    file: SourceFile
    step: object
    frozen_fragments: Mapping[str, Any]
    content: Mapping[str, Any]

    @property
    def groups(self) -> list[dict[str, tuple[int, ...]]]:
        """The names and shapes of the trained tensors in each of the optimizer's parameter groups, in order."""
        return [{name: _shape(shape) for name, shape in group.items()} for group in self.content["param_shapes"]]


def _shape(sizes: Sequence[int]) -> tuple[int, ...]:
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError("a shape has a size that is no count")
    return tuple(sizes)


def _read_model(path: Path, is_first: bool) -> _ModelFile:
    if not path.is_file():
        raise missing_file(path)
    file = SourceFile(path)
    content: Any = read_torch(file).content
    with _understanding(file):
        if content["module"] is None:
            raise _unsupported(path, "a pipeline")
        if content.get("mp_world_size", 1) != 1:
            raise _unsupported(path, "a model-parallel run")
        fragments = content.get("frozen_param_fragments") or {}
        return _ModelFile(file, content.get("global_steps"), fragments, content if is_first else {})


class _Piece(NamedTuple):
    """One rank's part of a tensor."""

    rank: _Rank
    buffer: int
    start: int
    length: int


class _Layout(ABC):
    """Where each trained tensor is in the ranks' buffers."""

    def __init__(self, ranks: Sequence[_Rank]) -> None:
        self.ranks = ranks
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.starts: dict[str, tuple[int, int]] = {}  # the number of its buffer, and its offset there

    @abstractmethod
    def pieces(self, name: str) -> list[_Piece]:
        """Return the ranks' parts of a tensor, in order."""

    def tensors(self, buffers_of: Callable[[_Rank], Sequence[FileArray]]) -> dict[str, LazyArray]:
        """Rebuild whole tensors from the ranks' flat buffers.

        `buffers_of` selects the weights or one of Adam's moments.
        """

        def tensor(name: str) -> GridArray:
            spec = ArraySpec(name, self.shapes[name], buffers_of(self.ranks[0])[self.starts[name][0]].dtype)

            def runs() -> list[Run]:
                return [
                    Run(buffers_of(piece.rank)[piece.buffer], piece.start, piece.length) for piece in self.pieces(name)
                ]

            return GridArray(spec, lambda: chunks_of_runs(spec, runs()))

        return {name: tensor(name) for name in self.shapes}

    def _wrong_length(self, model: _ModelFile) -> GptmapError:
        return GptmapError(
            f"The tensors that {model.file.path} lists do not fill the buffers in {self.ranks[0].file.path.name}, "
            "so the two come from different runs."
        )


class _FlatLayout(_Layout):
    """The layout of ZeRO stages 1 and 2, which concatenate a parameter group and split it among the ranks."""

    def __init__(self, ranks: Sequence[_Rank], model: _ModelFile) -> None:
        super().__init__(ranks)
        groups = model.groups
        if len(groups) != len(ranks[0].masters):
            raise self._wrong_length(model)
        self._rank_starts = []
        for number, group in enumerate(groups):
            gaps = ranks[0].gaps[number] if ranks[0].gaps else [0] * len(group)
            position = end = 0
            for (name, shape), gap in zip(group.items(), _shape(gaps)):
                self.shapes[name] = shape
                self.starts[name] = number, position
                end = position + math.prod(shape)
                position = end + gap
            rank_starts = list(accumulate((rank.masters[number].shape[0] for rank in ranks), initial=0))
            if len(gaps) != len(group) or not end <= rank_starts[-1] < position + 2 * len(ranks):
                raise self._wrong_length(model)
            self._rank_starts.append(rank_starts)

    def pieces(self, name: str) -> list[_Piece]:
        buffer, position = self.starts[name]
        end = position + math.prod(self.shapes[name])
        rank_starts = self._rank_starts[buffer]
        pieces = []
        while position < end:
            number = bisect_right(rank_starts, position) - 1
            length = min(end, rank_starts[number + 1]) - position
            pieces.append(_Piece(self.ranks[number], buffer, position - rank_starts[number], length))
            position += length
        return pieces


class _Stage3Layout(_Layout):
    """The layout of ZeRO stage 3: each tensor is split among all ranks, and each rank concatenates its parts."""

    def __init__(self, ranks: Sequence[_Rank], model: _ModelFile) -> None:
        super().__init__(ranks)
        buffer_starts = list(accumulate((master.shape[0] for master in ranks[0].masters), initial=0))
        position = 0
        for group in model.groups:
            for name, shape in group.items():
                buffer = min(bisect_right(buffer_starts, position), len(buffer_starts) - 1) - 1
                self.shapes[name] = shape
                self.starts[name] = buffer, position - buffer_starts[buffer]
                position += _share(shape, len(ranks))
                if position > buffer_starts[buffer + 1]:
                    raise self._wrong_length(model)
        if position != buffer_starts[-1]:
            raise self._wrong_length(model)

    def pieces(self, name: str) -> list[_Piece]:
        buffer, start = self.starts[name]
        lengths = _unpadded_shares(self.shapes[name], len(self.ranks))
        return [_Piece(rank, buffer, start, length) for rank, length in zip(self.ranks, lengths)]


def _share(shape: Sequence[int], rank_count: int) -> int:
    """Return how many values of a tensor each rank holds at stage 3, padding included."""
    return -(-math.prod(shape) // rank_count)


def _unpadded_shares(shape: Sequence[int], rank_count: int) -> list[int]:
    share = _share(shape, rank_count)
    return [max(0, min(share, math.prod(shape) - rank * share)) for rank in range(rank_count)]


def _check_rounds_to_module(layout: _Layout, model: _ModelFile) -> None:
    """Check that the rebuilt float32 weights round to the 16-bit weights in DeepSpeed's model file.

    Only both ends of each piece are compared. That is enough to detect ranks that were joined wrongly.
    """
    for name in layout.shapes:
        rounded = model.content["module"].get(name)
        if not isinstance(rounded, FileArray):
            continue
        if rounded.shape != layout.shapes[name]:
            raise ValueError(f"{name} has two shapes")
        position = 0
        for piece in layout.pieces(name):
            count = min(COMPARED_VALUES, piece.length)
            for skipped in {0, piece.length - count}:
                master = _peek(Run(piece.rank.masters[piece.buffer], piece.start + skipped, count))
                copy = _peek(Run(rounded, position + skipped, count))
                if not np.allclose(copy, master, ROUNDING.get(rounded.dtype, 0), SMALLEST_FLOAT16, equal_nan=True):
                    raise GptmapError(
                        f"{name} in {piece.rank.file.path} does not round to the one in {model.file.path.name}, so "
                        "one of the two files is damaged, or comes from another save or rank."
                    )
            position += piece.length


def _peek(run: Run) -> np.ndarray:
    """Read a few values of a buffer without checking its CRC, which would mean reading the whole buffer."""
    array = run.as_array(run.buffer.name, (run.length,))
    array.checked = None
    return array.read().astype(np.float32)


def _frozen_tensors(models: Sequence[_ModelFile]) -> dict[str, LazyArray]:
    """Return the frozen tensors of a stage 3 save, joined from the fragments in each rank's model file."""
    tensors: dict[str, LazyArray] = {}
    for name, sizes in (models[0].content.get("frozen_param_shapes") or {}).items():
        spec = ArraySpec(name, _shape(sizes), models[0].frozen_fragments[name].dtype)
        runs = []
        for model, length in zip(models, _unpadded_shares(spec.shape, len(models))):
            with _understanding(model.file):
                fragment = _flat(model.frozen_fragments[name], model.file)
                if (fragment.shape[0], fragment.dtype) != (_share(spec.shape, len(models)), spec.dtype):
                    raise ValueError(f"its fragment of {name} has another length or dtype")
            runs.append(Run(fragment, 0, length))
        tensors[name] = GridArray(spec, partial(chunks_of_runs, spec, runs))
    return tensors


def _with_the_rest(
    masters: Mapping[str, LazyArray], frozen: Mapping[str, LazyArray], model: _ModelFile
) -> dict[str, LazyArray]:
    """Add the frozen tensors, the buffers and the tied tensors to the trained float32 weights, and return all."""
    module = {name: tensor for name, tensor in model.content["module"].items() if isinstance(tensor, LazyArray)}
    weights = {**{name: tensor for name, tensor in module.items() if 0 not in tensor.shape}, **frozen, **masters}
    # Releases before 0.9.2 record no ties, but tied tensors share their place in the file.
    places = {
        name: (tensor.file, tensor.offset, tensor.shape)
        for name, tensor in module.items()
        if isinstance(tensor, FileArray)
    }
    owners = {place: name for name, place in places.items() if name in masters}
    ties = {name: owners[place] for name, place in places.items() if place in owners}
    for alias, name in {**ties, **(model.content.get("shared_params") or {})}.items():
        if alias not in masters and name in weights:
            weights[alias] = weights[name]
    return weights


def _optimizer_entries(layout: _Layout, first: _Rank) -> tuple[dict[str, LazyArray], dict[str, Callable[[], object]]]:
    """Return Adam's state under the keys that torch.distributed.checkpoint would give it."""
    moments = {}
    for kind in first.moments:
        tensors = layout.tensors(partial(_moments_of, kind))
        moments.update({f"optimizer.state.{name}.{kind}": tensor for name, tensor in tensors.items()})
    buffer_of = {name: buffer for name, (buffer, _) in layout.starts.items()}
    values: dict[str, object] = {
        f"optimizer.state.{name}.step": first.steps[buffer] for name, buffer in buffer_of.items() if first.steps
    }
    values["optimizer.param_groups"] = [
        {**group, "params": [name for name, buffer in buffer_of.items() if buffer in group["params"]]}
        for group in first.groups
    ]
    return moments, {key: partial(values.get, key) for key in values}


def _moments_of(kind: str, rank: _Rank) -> list[FileArray]:
    return rank.moments[kind]
