"""Reading a distributed checkpoint with torch itself, so that `verify` cannot repeat a mistake of gptmap's reader."""

from __future__ import annotations

import math
import pickle
import warnings
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptmap.errors import GptmapError
from gptmap.formats.sharded import Reader, distributed, safetensors_shards
from gptmap.formats.sharded.grid import GridArray
from gptmap.formats.sharded.shards import Shards
from gptmap.formats.stored import ArraySpec, LazyArray


class TorchShardsReader:
    """Opens the checkpoints of FSDP runs with torch's own reader, where the installed torch can read them.

    Attributes:
        notes: A sentence for each save that torch could not read.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []

    def __call__(self, reader: Reader, folder: Path) -> Shards:
        shards = reader.read(folder)
        if reader is distributed and shards.vetted_metadata is None:
            reason = "its metadata names classes that torch would run"
        elif reader not in (distributed, safetensors_shards):
            reason = "it is not one of torch's own formats"
        else:
            try:
                return replace(shards, tensors=_Checkpoint(shards).tensors)
            except GptmapError:
                raise
            except Exception as error:  # a release that lacks the format, or a class of it, may raise anything
                reason = f"release {torch.__version__} fails with {type(error).__name__}"
        self.notes.append(
            f"torch could not read {folder}, since {reason}. It is read by the converter's own reader, so a misread "
            "could fool both."
        )
        return shards


class _Checkpoint:
    """A checkpoint from which torch loads one whole tensor at a time."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._library: Any = import_module("torch.distributed.checkpoint")
        if shards.vetted_metadata is None:
            self._reader = self._library.HuggingFaceStorageReader(str(shards.folder))
            metadata = self._reader.read_metadata()
        else:
            self._reader = self._library.FileSystemReader(str(shards.folder))
            metadata = pickle.loads(shards.vetted_metadata)  # the very bytes that were vetted, and not the file again
        self._reader.read_metadata = lambda *arguments, **options: metadata
        self._entries = {key: entry for key, entry in metadata.state_dict_metadata.items() if hasattr(entry, "size")}
        # A whole tensor is read for any block of it. Two are kept, since tied halves are compared.
        self.load_again = lru_cache(maxsize=2)(self.load)
        self.tensors: dict[str, LazyArray] = {key: DistributedTensor(self._spec(key), self) for key in self._entries}
        if self._entries:  # try the smallest, to see whether this release can read them
            self._load(min(self._entries, key=lambda key: math.prod(self._entries[key].size)))

    def _spec(self, key: str) -> ArraySpec:
        entry = self._entries[key]
        return ArraySpec(key, tuple(entry.size), str(entry.properties.dtype).rpartition(".")[2])

    def load(self, key: str) -> Tensor:
        """Return a whole tensor in float32."""
        try:
            return self._load(key).float()
        except GptmapError:
            raise
        except Exception as error:
            raise GptmapError(
                f"torch cannot read {key} in {self._shards.folder}: {str(error).strip().splitlines()[-1:]}"
            ) from error

    def _load(self, key: str) -> Tensor:
        own = self._shards.tensors[key]
        assert isinstance(own, GridArray)
        # Opening a chunk refuses one that holds anything but a tensor. Older releases of torch would run that.
        for chunk in own.chunks:
            chunk.array  # noqa: B018
        entry = self._entries[key]
        state = {key: torch.full(entry.size, math.nan).to(entry.properties.dtype)}
        load = getattr(self._library, "load", None) or self._library.load_state_dict
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            try:
                load(state, storage_reader=self._reader, no_dist=True)
            except self._library.CheckpointException as error:  # which is no Exception
                raise RuntimeError(str(error)) from error
        return state[key]


class DistributedTensor(LazyArray):
    """A tensor that torch joins from its chunks."""

    def __init__(self, spec: ArraySpec, checkpoint: _Checkpoint) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self._key = spec.name  # a copy of the array may get another name
        self._checkpoint = checkpoint

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self._checkpoint.load_again(self._key).numpy().reshape(self.flat_shape)[rows, columns].copy()

    def load(self) -> Tensor:
        """Load the whole tensor in float32, into newly allocated memory."""
        return self._checkpoint.load(self._key)
